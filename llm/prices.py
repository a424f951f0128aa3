"""What tokens cost, from the user or from the table that genai-prices ships. Nothing is fetched."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from prefect_chunks.llm.provider import library

Usage = Mapping[str, int]
_CACHED = "cache_read_tokens", "cache_write_tokens"
_SHORT = 30_000  # Input tokens. Prices that rise with a request's length do so above this.


class Prices:
    def __init__(
        self, provider: str, address: str, model: str, given: tuple[float, float] | None
    ) -> None:
        self._provider, self._address, self._model, self._given = provider, address, model, given
        self._rates = lru_cache(maxsize=2)(self._find_rates)

    def __reduce__(self) -> Any:
        return Prices, (self._provider, self._address, self._model, self._given)

    @cached_property
    def _listed(self) -> Any:
        """The model's entry at this address, or else at the provider, as behind a proxy."""
        table = library("genai_prices")
        for place in ({"provider_api_url": self._address}, {"provider_id": self._provider}):
            with suppress(LookupError):
                found = table.calc_price(table.Usage(input_tokens=1000), self._model, **place)
                return found if found.total_price else None
        return None

    @property
    def are_known(self) -> bool:
        return bool(self._given or self._listed)

    def of(self, usage: Usage, batch: bool) -> float:
        """Dollars, or 0 if the prices are not known."""
        tokens_in, tokens_out = usage["input_tokens"], usage["output_tokens"]
        if self._given:
            full = (tokens_in * self._given[0] + tokens_out * self._given[1]) / 1e6
            return full / 2 if batch else full
        if not self._listed:
            return 0
        cached = {name: count for name in _CACHED if (count := usage.get(name))}
        tokens_in = max(tokens_in, sum(cached.values()))
        counts = {"input_tokens": tokens_in, "output_tokens": tokens_out, **cached}
        # For each minute, because some prices go by the time of day.
        rates = self._rates(batch, time.time() // 60) if tokens_in <= _SHORT else None
        return _at_rates(counts, rates) if rates else self._from_table(counts, batch)

    def _from_table(self, usage: Usage, batch: bool) -> float:
        listed, counts = self._listed, library("genai_prices").Usage(**usage)
        context = {"processing": "batch"} if batch else None
        price = listed.model.calc_price(counts, listed.provider, price_context=context)
        return float(price.total_price)

    def _find_rates(self, batch: bool, minute: float) -> dict[str, float] | None:
        """Dollars a token of a short request, or None if the table's price is no sum of such rates.

        Asking the table about every reply would take a tenth of a call's time.
        """
        units = ("input_tokens", "output_tokens")
        rates = {name: self._from_table({name: 1}, batch) for name in units}
        for name in _CACHED:  # These are counted among the input too.
            rates[name] = self._from_table({units[0]: 1, name: 1}, batch) - rates[units[0]]
        longest = dict.fromkeys(units, _SHORT) | dict.fromkeys(_CACHED, _SHORT // 3)
        holds = math.isclose(_at_rates(longest, rates), self._from_table(longest, batch))
        return rates if holds else None


def _at_rates(usage: Usage, rates: Mapping[str, float]) -> float:
    return max(0.0, sum(count * rates[name] for name, count in usage.items()))
