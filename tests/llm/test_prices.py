"""A reply costs what genai-prices says, although the table is not asked about each one."""

import random

import genai_prices
import pytest

from prefect_chunks.llm.prices import Prices


@pytest.mark.parametrize(
    ("address", "model"),
    [
        ("https://api.openai.com/v1", "gpt-4o-mini"),
        ("https://api.anthropic.com", "claude-sonnet-4-5"),  # Dearer for a long request.
        ("https://generativelanguage.googleapis.com", "gemini-2.5-pro"),
        ("https://api.perplexity.ai", "sonar"),  # A fee for each request.
    ],
)
def test_the_price_is_the_tables_for_short_long_and_cached_requests(address, model):
    prices, draw = Prices("openai", address, model, None), random.Random(0).randrange
    for _ in range(200):
        most, batch = 10 ** draw(1, 7), bool(draw(2))
        cached = {
            name: draw(most) * draw(2) for name in ("cache_read_tokens", "cache_write_tokens")
        }
        usage = {"input_tokens": sum(cached.values()) + draw(most), "output_tokens": draw(most)}
        listed = genai_prices.calc_price(
            genai_prices.Usage(**usage, **cached),
            model,
            provider_api_url=address,
            price_context={"processing": "batch"} if batch else None,
        )
        assert prices.of(usage | cached, batch) == pytest.approx(float(listed.total_price), 1e-9)
