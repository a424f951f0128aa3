"""What tokens cost, from the user or from the table that genai-prices ships. Nothing is fetched."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from prefect_chunks.llm.provider import Provider, library


class Prices:
    def __init__(self, provider: Provider, model: str, given: tuple[float, float] | None) -> None:
        self._provider, self._model, self._given = provider, model, given

    def __reduce__(self) -> Any:
        return Prices, (self._provider, self._model, self._given)

    @cached_property
    def _listed(self) -> Any:
        """The model's entry at this address, or else at the provider, as behind a proxy."""
        table, provider = library("genai_prices"), self._provider
        for place in ({"provider_api_url": provider.address}, {"provider_id": provider.name}):
            with suppress(LookupError):
                found = table.calc_price(table.Usage(input_tokens=1000), self._model, **place)
                return found if found.total_price else None
        return None

    @property
    def are_known(self) -> bool:
        return bool(self._given or self._listed)

    def of(self, usage: Mapping[str, int], batch: bool) -> float:
        """Dollars, or 0 if the prices are not known."""
        tokens_in, tokens_out = usage["input_tokens"], usage["output_tokens"]
        if self._given:
            full = (tokens_in * self._given[0] + tokens_out * self._given[1]) / 1e6
            return full / 2 if batch else full
        if not (listed := self._listed):
            return 0
        cached = {
            name: count for name, count in usage.items() if name.startswith("cache") and count
        }
        counts = library("genai_prices").Usage(
            input_tokens=max(tokens_in, sum(cached.values())), output_tokens=tokens_out, **cached
        )
        context = {"processing": "batch"} if batch else None
        price = listed.model.calc_price(counts, listed.provider, price_context=context)
        return float(price.total_price)
