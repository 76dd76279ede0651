"""Faults put into the product on purpose, which the other checks must find."""

import pytest

from tests.simulation import check_models, check_weights  # isort: skip (it sets vLLM's environment)

from kvshm.connector.vllm.connector import KVShmConnector
from kvshm.connector.vllm.model import drafts, replicas
from kvshm.connector.vllm.scheduler.blocks import Blocks
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.stamping import Stamping
from kvshm.connector.vllm.scheduler.stamps import BlockStamps
from tests.simulation.configs import RELEASE
from tests.simulation.serving import cached_tokens, serve, serve_and_evict, start


@pytest.mark.skipif(RELEASE < 30, reason="it has no hook between the model and the drafter")
def test_a_store_that_runs_ahead_of_the_drafter(host, monkeypatch):
    monkeypatch.setattr(KVShmConnector, "finish_forward", KVShmConnector.wait_for_save)
    serve(start(host, draft="draft_model"))
    with pytest.raises(AssertionError, match="read wrong KV"):
        serve(start(host, draft="draft_model"))


@pytest.mark.skipif(RELEASE >= 34, reason="its runner never skips the drafter")
def test_a_store_after_a_skipped_drafter(host, monkeypatch):
    monkeypatch.setattr(drafts, "is_skipped", lambda *_: False)
    check = check_models.test_a_step_whose_drafter_is_skipped_leaves_nothing_in_the_cache
    with pytest.raises(AssertionError):
        check(host, monkeypatch, prefix_caching=False)
    assert cached_tokens(host) == 32  # of which the drafter wrote 16


@check_models.reading_ahead
def test_a_cap_that_ignores_the_lookahead(host, monkeypatch):
    def prompt_chunks(blocks, request):
        return blocks.keyed_chunks(request, request.num_prompt_tokens)

    monkeypatch.setattr(Blocks, "prompt_chunks", prompt_chunks)
    check = check_models.test_a_drafter_hits_to_its_lookahead_and_a_replay_writes_nothing
    with pytest.raises(AssertionError):
        check(host, "mtp", 3, async_scheduling=False, length=33)
    assert cached_tokens(host) == 32  # though the last chunk depends on two sampled tokens


def test_ranks_taken_for_identical_under_context_parallelism(host, monkeypatch):
    monkeypatch.setattr(replicas, "count", lambda *_: 4)
    engine = start(host, [check_models.MLA], tensor_ranks=4, decode_context_ranks=2)
    serve_and_evict(engine)
    with pytest.raises(AssertionError, match="read wrong KV"):
        serve_and_evict(engine)


def test_no_stamp(host, monkeypatch):
    monkeypatch.setattr(BlockStamps, "all_match", lambda *_, **__: True)
    with pytest.raises(AssertionError, match="read wrong KV"):
        check_weights.test_what_vllms_own_cache_has_of_earlier_weights_is_not_stored(host)


def test_a_tail_that_is_stamped_after_a_bad_hit_of_vllms_own(host, monkeypatch):
    monkeypatch.setattr(Stamping, "_has_own_stamp", lambda *_: True)
    with pytest.raises(AssertionError, match="read wrong KV"):
        check_weights.test_nor_is_a_tail_that_was_computed_after_such_a_hit(host)


def test_a_stamp_that_forgets_weights_which_changed_and_changed_back(host, monkeypatch):
    stamp_of = Namespaces.stamp_of

    def by_weights(namespaces, state):
        return stamp_of(namespaces, state)._replace(changes=namespaces.weights.sharing())

    monkeypatch.setattr(Namespaces, "stamp_of", by_weights)
    with pytest.raises(AssertionError, match="read wrong KV"):
        check_weights.test_nor_does_it_if_the_weights_change_back(host)
