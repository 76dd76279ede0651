"""A fault anywhere in the connector fails no request, and leaves no block held."""

import collections
import contextlib
import functools
import inspect
import logging.handlers
import random
from unittest import mock

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import vllm
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.renderers.base import BaseRenderer

from kvshm.connector.vllm import connector, optional, stats
from kvshm.connector.vllm import names as connector_names
from kvshm.connector.vllm.compat import patches
from kvshm.connector.vllm.guard import BadSetting
from kvshm.connector.vllm.scheduler import (
    admission,
    blocks,
    caching,
    eligibility,
    leaders,
    loads,
    namespaces,
    stamping,
    stores,
)
from kvshm.connector.vllm.worker.caching import CachingWorker
from tests.simulation.changes import ADAPTERS
from tests.simulation.check_status import rows
from tests.simulation.check_weights import moved
from tests.simulation.connector import Planted
from tests.simulation.host import Host
from tests.simulation.serving import CHUNK, PROMPT, evict, names, run, serve, start

SIDES = caching.CachingScheduler, CachingWorker
PARTS = (
    *(admission.Admission, blocks.Blocks, eligibility.Eligibility, loads.Loads),
    *(namespaces.Namespaces, stamping.Stamping, stores.Stores, stats.Recorder),
    leaders.Leaders,
    *(optional.Explanations, optional.SparedPrefill),
    *(optional.KVEvents, optional.LazyStores, optional.Retentions),
)
_HANDS_OVER = "uncached", "report", "close"  # these run after the fault


def methods_of(owner):
    found = inspect.getmembers(owner, inspect.isfunction)
    return [name for name, _ in found if name not in _HANDS_OVER and name != "__init__"]


def work(host):
    """Return the engine, after loads and stores of every kind have been under way at once."""
    events = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}
    options = {"tensor_ranks": 2, "async_scheduling": True, "max_requests": 2, "step_tokens": 20}
    lazy = {"kvshm.lazy_offload": configs.RELEASE >= 30}
    engine = start(host, spare_blocks=30, sections=events, settings=lazy, **options)
    engine.copy_chance, requests = 0.5, []
    for turn in range(3):
        for number in range(1, 7):
            params = {"kvshm.retain_s": 9} if number % 2 else None  # these are stored at once
            requests.append(engine.add(next(names), [number] * 33, 3, params))
        for _ in range(4):
            engine.step()
        if turn == 2:
            host.run_copies()
            engine.copy_chance = 1
            engine.collect_steps()
            assert engine.core.reset_prefix_cache(True)
        run(engine)
        evict(engine)
    engine.scheduler.connector.may_load_async(requests[0])
    engine.scheduler.connector.has_pending_block_frees()
    for worker in engine.workers:
        worker.restore_kv_caches()
        worker.get_kv_connector_stats()
    engine.scheduler.connector.checkpoint_prepare()
    engine.scheduler.connector.checkpoint_restore()
    for lora in ADAPTERS[0], moved(load_inplace=True):
        engine.core.call("add_lora", lora)
    engine.core.reload_weights(1)
    engine.core.reset_prefix_cache(reset_connector=True)
    requests.append(engine.add(next(names), PROMPT, 3))
    run(engine)
    assert [request.num_output_tokens for request in requests] == [3] * len(requests)
    engine.check_idle()
    return engine


def work_with_fault(owner, name, fails_at):
    """The method raises at its call of that number."""
    original, calls = getattr(owner, name), 0

    @functools.wraps(original)
    def planted(*arguments, **options):
        nonlocal calls
        calls += 1
        if calls == fails_at:
            raise Planted
        return original(*arguments, **options)

    with Host(random.Random(0), CHUNK).installed() as host, mock.patch.object(owner, name, planted):
        engine = work(host)
        serve(engine, [7])
        host.pass_time(0.1)
        assert rows(host)[-1]["state"] == "uncached" and "Planted" in rows(host)[-1]["reason"]
        assert not any(session.route for session in host.server.service.sessions.present())
        assert not host.cache.index.leased_entries


@functools.cache
def calls_without_a_fault():
    calls = collections.Counter()

    def counting(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            calls[owner, name] += 1
            return original(*arguments, **options)

        return mock.patch.object(owner, name, counted)

    with Host(random.Random(0), CHUNK).installed() as host, contextlib.ExitStack() as stack:
        for owner in *SIDES, *PARTS:
            for name in methods_of(owner):
                stack.enter_context(counting(owner, name))
        work(host)
        assert host.seen["loads"] > 2 and host.seen["commits"] > 2
    return calls


@pytest.mark.parametrize(
    ("owner", "name"),
    [(side, name) for side in SIDES for name in methods_of(side)],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_fault_in_a_hook_is_logged_once_and_the_engine_goes_on(owner, name, faults):
    calls = calls_without_a_fault()[owner, name]
    assert calls, "the work should reach every hook"
    for fails_at in sorted({1, (calls + 2) // 3, (2 * calls + 2) // 3}):
        faults.clear()
        work_with_fault(owner, name, fails_at)
        assert [type(record.exc_info[1]) for record in faults] == [Planted]


@pytest.mark.parametrize("owner", PARTS, ids=lambda owner: owner.__name__)
def test_so_is_a_fault_in_the_middle_of_a_hook(owner, faults):
    for name in methods_of(owner):
        if calls := calls_without_a_fault()[owner, name]:
            faults.clear()
            work_with_fault(owner, name, (calls + 1) // 2)
            assert len(faults) == 1, name


@pytest.fixture
def faults():
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.ERROR)
    log = logging.getLogger("kvshm.connector.vllm")
    with mock.patch.object(log, "handlers", [handler]), mock.patch.object(log, "propagate", False):
        yield handler.buffer


def test_every_hook_that_does_anything_is_guarded():
    constant = {"start_load_kv", "wait_for_layer_load", "save_kv_layer"}
    constant |= {"supports_lookahead_block_hashes", "supports_checkpoint"}
    for name, found in vars(connector.KVShmConnector).items():
        function = getattr(found, "__func__", found)
        if inspect.isfunction(function) and name not in {*constant, "__init__", "give_up"}:
            assert function.__code__.co_name == "guard", name


def test_a_fault_in_a_hook_of_the_class_gets_a_safe_answer(faults, monkeypatch):
    monkeypatch.setattr(connector, "preferred_layout", mock.Mock(side_effect=Planted))
    for _ in range(2):
        assert connector.KVShmConnector.get_required_kvcache_layout(None) is None
    assert len(faults) == 1


@pytest.mark.parametrize("setting", [{"kvshm.prot": 1}, {"kvshm.transport": "cuda_ipc"}])
def test_a_setting_that_cannot_work_still_stops_the_start(host, setting):
    host.routes["cuda_ipc"] = host.routes["cuda_ipc"]._replace(needs_gpu=True)
    with pytest.raises(BadSetting, match=r"did you mean kvshm\.port|cannot reach tensors on cpu"):
        start(host, settings=setting)


def marks(transfer):
    renderer = mock.Mock(config=configs.changed(configs.make_config()))
    renderer.config.kv_transfer_config, renderer.model_config = (
        transfer,
        renderer.config.model_config,
    )
    given = {"image": ["cat.png"]}
    return BaseRenderer._process_mm_uuids(renderer, {}, {}, given, "request") != given


def selecting(name, **fields):
    return KVTransferConfig(name, kv_role="kv_both", **fields)


def test_the_media_ids_of_an_engine_without_kvshm_are_left_alone(monkeypatch):
    def multi(name):
        members = {"connectors": [{"kv_connector": "NixlConnector"}, {"kv_connector": name}]}
        return selecting("MultiConnector", kv_connector_extra_config=members)

    lmcache = selecting(connector_names.LMCACHE_NAME), multi(connector_names.LMCACHE_NAME)
    never = (
        None,
        selecting(connector_names.LMCACHE_NAME, kv_connector_module_path="lmcache.connector"),
        selecting("NixlConnector", engine_id=connector_names.NAME),
    )
    for replaces in False, True:
        monkeypatch.setenv(connector_names.REPLACE_VARIABLE, str(replaces))
        assert [marks(each) for each in lmcache] == [replaces] * 2
        assert not any(map(marks, never))
        assert marks(multi(connector_names.NAME))


def test_a_renderer_that_has_changed_fails_no_request(faults):
    ids = {"image": ["cat.png"]}
    assert patches._mark_media_ids(lambda renderer: ids, object()) is ids


def test_nothing_is_wrapped_on_a_release_that_runs_uncached(monkeypatch):
    monkeypatch.setattr(BaseRenderer, "_process_mm_uuids", original := lambda: None)
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    patches.wrap_configuration()
    assert BaseRenderer._process_mm_uuids is original


def test_the_reset_of_an_engine_without_kvshm_is_vllms_own():
    core, original = mock.Mock(spec=["scheduler"]), mock.Mock()
    core.scheduler = mock.Mock(spec=["connector"], connector=None)
    assert patches._free_blocks_for_reset(original, core, True) is original.return_value
    original.assert_called_once_with(core, True)
