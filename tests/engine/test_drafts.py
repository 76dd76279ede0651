"""A real engine with a draft model. Wrong draft KV leaves the output alone, so bytes count."""

import pytest

from tests.engine import inside
from tests.engine.harness import prompt, same_output
from tests.engine.models import write_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def drafting(model):
    draft = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    return {"speculative_config": draft}


def test_a_hit_restores_the_drafts_kv_and_another_draft_misses(
    host, other_host, llama, uncached, server, tmp_path
):
    draft, other = (host.run(write_model, "llama", tmp_path / str(n), seed=n) for n in (1, 2))
    with host.start(llama, server.url, **drafting(draft)) as writer:
        _, (stored,) = writer.call(inside.pages_of_a_prompt, prompt(0), 768)
    with other_host.start(llama, server.url, **drafting(draft)) as reader:
        reader.ask(prompt(1, 300))
        reply, (loaded,) = reader.call(inside.pages_of_a_prompt, prompt(0), 768)
    with host.start(llama, server.url, **drafting(other)) as stranger:
        missed = stranger.ask(prompt(0))
    assert (reply.cached_tokens, missed.cached_tokens) == (768, 0)
    assert same_output(reply, uncached.ask(prompt(0)))
    assert sum("draft" in layer for layer in stored.digests) == 2
    assert len({page for pages in stored.digests.values() for page in pages}) == 4 * 768 // 128
    assert loaded.blocks != stored.blocks and loaded.digests == stored.digests
    assert not writer.warnings + reader.warnings
