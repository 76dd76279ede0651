"""One seed: a model, one or two engines, their traffic, and all that goes wrong around them."""

import functools
import itertools
import os
import random
from unittest import mock

import numpy as np

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from vllm.v1.request import RequestStatus

from kvshm.connector.vllm.compat.releases import UNTESTED_VARIABLE
from kvshm.server.cache.keys import key_prefixes
from kvshm.transport.protocol.messages import KEY_BYTES
from tests.simulation.changes import Changes
from tests.simulation.engine import FIRST_OUTPUT_TOKEN, Engine
from tests.simulation.host import Host
from tests.simulation.models import draw_model
from tests.simulation.nodes import draw_nodes, spread, traits_of

MAX_TOKENS = 72
_MAX_DRAIN_TICKS = 3000
_FAULTS = ["abort"] * 4 + ["preempt", "reset", "sleep", "stick", "stall", "kill"]
_SURVIVED = "abort", "preemptions", "failed loads"
_MEMBERS = [None] * 4 + [(None, "Shortener"), ("Shortener", None)]


class Scenario:
    def __init__(self, seed, is_plain=False):
        """A plain one has only what kvshm caches unasked on a release that it has not tested."""
        self.is_plain = is_plain
        self.rng = rng = random.Random(seed)
        self.host = self._add_host(beside=None)  # the schedulers'
        self.seen, self.hosts = self.host.seen, self.host.hosts
        self.fault_rate = rng.choice([0, 0.05, 0.2])
        self.allocation_failure_rate = rng.choice([0, 0, 0.1])
        self.save_decode = rng.random() < 0.3
        self.is_cramped = rng.random() < 0.15  # one prompt takes most of the pool
        self.engines = []
        self._prompts = [[rng.randrange(1000) for _ in range(MAX_TOKENS)] for _ in range(2)]
        self._names = (f"request-{number}" for number in itertools.count())
        self._may_load = set()  # request names
        self._storing = {}  # by request name: the request, its KV, how many tokens it may store
        self._storable = {}  # by key: a sequence's KV, and where in it the chunk ends
        self._weights_of = {}  # by namespace, with those of its adapter
        self._changes = Changes(rng, self.seen, self._empty)
        self._parent_of = {}  # by the server's key, for full attention
        self.model = draw_model(rng)
        while is_plain and (self.model.speculation or self.model.kinds != ("full",)):
            self.model = draw_model(rng)

    def run(self):
        with self.host.installed(), mock.patch.dict(os.environ):
            self._start_engines()
            for _ in range(self.rng.randint(6, 12)):
                self._arrive()
                for _ in range(self.rng.choice([0, 1, 3, 5, 8])):
                    if self.rng.random() < self.fault_rate:
                        self._fault(self.rng.choice(_FAULTS), self.rng.choice(self.engines))
                    self._interrupt_long_hits()
                    self._changes.maybe_change(self.engines)
                    self._tick()
            self._drain()
        return self.seen

    # The deployment

    def _add_host(self, beside):
        rng, sizes = self.rng, [1 << 11, 1 << 13, 1 << 16, 1 << 16]
        host = Host(rng, rng.choice([8, 8, 16, 10]), rng.choice(sizes), beside)
        host.eviction_policy = rng.choice(["LRU", "adaptive"])
        host.start()
        host.copy_failure_rate = rng.choice([0, 0, 0.05, 0.2])
        host.lookup_delays_s = rng.choice([[0.0], [0.0, 0.0005, 0.02], [0.0, 0.0, 0.1, 0.5]])
        host.eviction_rate = rng.choice([0, 0, 0.3])
        host.check_commit = self._check_commit
        return host

    def _start_engines(self):
        rng, model = self.rng, self.model
        nodes = draw_nodes(rng, len(model.layers_by_rank))
        for _ in range(max(nodes)):
            self._add_host(beside=self.host)
        if model.is_recurrent and model.speculation:
            os.environ[UNTESTED_VARIABLE] = "1"
        if "ring" in model.kinds:  # few seeds draw one, and some of its loads must fail
            self.host.eviction_rate = 0.3
        prefix_caching = model.is_recurrent or rng.random() < 0.7
        fine_hashes = model.kinds == ("recurrent", "full") and model.is_plain and rng.random() < 0.3
        fine_hashes &= not model.has_draft_window  # vLLM refuses the two together
        roles = rng.choice(
            [["kv_both"]] * (1 if prefix_caching else 4)
            + [["kv_both"] * 2, ["kv_producer", "kv_consumer"], ["kv_producer", "kv_both"]]
        )
        members, is_lazy = None if self.is_plain else rng.choice(_MEMBERS), rng.random() < 0.4
        # A short limit brings requests near it, where vLLM may skip the drafter.
        max_tokens = rng.choice([64, MAX_TOKENS]) if model.speculation else MAX_TOKENS
        for role in roles:
            config = configs.make_config(
                max_tokens=max_tokens,
                step_tokens=rng.choice(
                    [17, 23, 30, MAX_TOKENS, 2 * MAX_TOKENS, *model.short_steps]
                ),
                max_requests=rng.choice([2, 8]),
                prefix_caching=prefix_caching,
                async_scheduling=rng.random() < 0.5 or model.drafts_in_a_pipeline,
                role=role,
                settings={
                    "save_decode_cache": self.save_decode,
                    "kvshm.mq_timeout": 1,
                    "kvshm.lazy_offload": is_lazy,
                    "kvshm.weights": self._changes.known_by,
                },
                members=members,
                **model.ranks,
            )
            config = spread(config, nodes)
            if model.speculation:
                config = configs.speculating(config, model.speculation)
            config.cache_config.prefix_match_unit = 2 if fine_hashes else None
            config.cache_config.prefix_cache_retention_interval = rng.choice([0, None])
            config.scheduler_config.policy = rng.choice(["fcfs", "fcfs", "priority"])
            if hasattr(config.scheduler_config, "max_num_inflight_kv_loads"):
                config.scheduler_config.max_num_inflight_kv_loads = rng.choice([None, None, 1, 4])
            spare_blocks = 0 if self.is_cramped else rng.choice([2, 8, 20, 100])
            spare_blocks = max(spare_blocks, model.least_spare_blocks)
            engine = Engine(self.host, config, model.layers_by_rank, spare_blocks, nodes)
            engine.copy_chance = rng.choice([0.15, 0.5, 0.9])
            self._fail_some_allocations(engine.scheduler.kv_cache_manager)
            engine.on_jobs = functools.partial(self._check_namespaces, engine)
            self.engines.append(engine)
        self.traits = [
            *model.traits,
            *traits_of(nodes, model),
            self.host.eviction_policy,
            f"prefix caching {'on' if prefix_caching else 'off'}",
            *([f"kvshm as member {members.index(None)}"] if members else []),
            *sorted({engine.config.scheduler_config.policy for engine in self.engines}),
            *["save_decode_cache"] * self.save_decode,
            *["lazy stores"] * (is_lazy and prefix_caching and model.has_only_full_attention),
            *sorted({type(engine.scheduler).__name__ for engine in self.engines}),
        ]

    def _fail_some_allocations(self, manager):
        allocate = manager.allocate_slots
        manager.allocate_slots = lambda *arguments, **options: (
            None
            if self.rng.random() < self.allocation_failure_rate
            else allocate(*arguments, **options)
        )

    # What happens to it

    def _arrive(self):
        rng, name = self.rng, next(self._names)
        engine = rng.choice(self.engines)
        prompt = rng.choice(rng.choice([self._prompts[:1], self._prompts]))[
            : rng.choice([32, 33, 48, 60, rng.randint(1, 60)])
        ]
        if self.is_cramped and rng.random() < 0.7:
            prompt = rng.choice(self._prompts[:2])[:60]
        if rng.random() < 0.3:
            prompt = prompt[: rng.randint(0, len(prompt))] + [rng.randrange(1000)] * 9
        prompt = prompt[:60]
        new_tokens = rng.choice([1, 1, 3, 10])
        # A later request may be this conversation's next turn.
        answer = range(FIRST_OUTPUT_TOKEN + len(prompt), FIRST_OUTPUT_TOKEN + MAX_TOKENS)
        self._prompts.append([*prompt, *answer])
        option, value = rng.choice(
            [(None, None)] * 12
            + [("skip_save", True), ("skip_load", True), ("max_offload_tokens", rng.randint(0, 40))]
            + [
                ("retain_s", 1),
                ("logprobs", 0),
                ("cache_salt", rng.choice("ab")),
                ("resumable", True),
            ]
        )
        if option == "resumable" and {"recurrent", "ring", "speculation"} & set(self.traits):
            option = None  # vLLM itself then computes past the tokens that the stream keeps
        if option == "resumable" and engine.config.max_concurrent_batches > 1:
            option = None  # vLLM itself loses a stream that it preempts with a step in flight
        if option == "resumable" and self.is_plain:
            option = None
        options = {option: value} if option else {}
        if option in ("skip_save", "skip_load", "max_offload_tokens", "retain_s"):
            options = {"params": {rng.choice(["kvshm.", "lmcache."]) + option: value}}
        is_multi = engine.config.kv_transfer_config.kv_connector == "MultiConnector"
        if is_multi and not option and rng.random() < 0.5:
            prompt = [*prompt[: len(prompt) // 8 * 8], 7]  # cut to a chunk's edge
            options = {"params": {"cut": 1}}
        options["lora_request"] = None if option == "resumable" else self._changes.adapter()
        options |= {"priority": rng.randrange(3), "arrival_time": self.host.now}
        request = engine.add(name, prompt, new_tokens, **options)
        self.seen["shortened prompts"] += (is_cut := request.num_prompt_tokens < len(prompt))
        role = engine.config.kv_transfer_config.kv_role
        if role != "kv_producer" and option not in ("skip_load", "logprobs", "resumable"):
            self._may_load.add(name)
        if role != "kv_consumer" and option not in ("skip_save", "resumable"):
            limit = request.num_prompt_tokens - engine.lookahead
            has_stale_hashes = is_cut and not configs.adapter.cuts_hashes
            limit = MAX_TOKENS if self.save_decode and not has_stale_hashes else max(0, limit)
            limit = min(limit, value) if option == "max_offload_tokens" else limit
            self._storing[name] = engine, request, engine.kv_of(request), limit

    def _interrupt_long_hits(self):
        """A fault at a random time would seldom meet one."""
        for engine in self.engines if self.is_cramped else ():
            is_loading = any(
                request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
                for request in engine.scheduler.requests.values()
            )
            is_full = 2 * engine.pool.get_num_free_blocks() < engine.pool.num_gpu_blocks
            if is_loading and is_full and self.rng.random() < 0.5:
                self._fault(self.rng.choice(["preempt", "sleep"]), engine)
                self.seen["resets during a hit in most of the pool"] += 1

    def _fault(self, fault, engine):
        if fault == "abort":
            self._abort(engine.scheduler)
        elif fault == "preempt":
            self._empty(engine, lambda: engine.core.reset_prefix_cache(True))
        elif fault == "sleep":
            self._empty(engine, lambda: engine.core.nap(self.rng))
        elif fault == "reset":
            engine.core.reset_prefix_cache(False, True)
        elif fault == "stick":
            self.rng.choice(self.host.lanes).stuck = True
        else:
            getattr(self.rng.choice(self.hosts), fault)()
        self.seen[fault] += 1

    def _empty(self, engine, reset):
        """With a healthy server, only what would stop it without kvshm may stop a reset."""
        host, scheduler = self.host, engine.scheduler
        if configs.adapter.loses_preempted_steps:
            engine.collect_steps()
        if is_prompt := self.rng.random() < 0.5:
            host.run_copies()
        is_healthy = is_prompt and all(each.answers for each in self.hosts)
        is_healthy &= not any(lane.stuck for lane in host.lanes)
        is_healthy &= all(each.is_server_alive() for each in host.sessions)  # no old DMA
        is_vllms_doing = any(request.resumable for request in scheduler.requests.values()) or (
            engine.config.kv_transfer_config.kv_connector == "MultiConnector"
            and scheduler.defer_block_free
        )
        self.seen["resets with blocks held"] += scheduler.connector.has_pending_push_work()
        self.seen["resets with a hit waiting"] += any(
            request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            for request in scheduler.requests.values()
        )
        try:
            return reset()
        except RuntimeError as error:
            assert "Failed to reset" in str(error) and (is_vllms_doing or not is_healthy), error
            return False

    def _abort(self, scheduler):
        by_status = {
            r.status: name for name, r in scheduler.requests.items() if not r.is_finished()
        }
        if by_status:
            status = self.rng.choice(list(by_status))
            scheduler.finish_requests(by_status[status], RequestStatus.FINISHED_ABORTED)
            self.seen[f"aborts while {status.name}"] += 1

    def _tick(self, recovery_chance=0.1):
        rng, host = self.rng, self.host
        host.pass_time(rng.choice([0.001, 0.01, 0.01, 0.1, 0.6]))
        if rng.random() < recovery_chance:
            self._recover()
        for engine in self.engines:
            self._continue_streams(engine)
            host.run_copies(engine.copy_chance)
            self._note_storable_keys()
            engine.step()
            while engine.jobs:
                self._check_jobs(engine, engine.jobs.pop())

    def _recover(self):
        for host in self.hosts:
            host.resume() if host.cache else host.start()
        for lane in self.host.lanes:
            lane.stuck = False

    def _continue_streams(self, engine):
        for name, request in list(engine.scheduler.requests.items()):
            if request.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
                if request.num_tokens < 50 and self.rng.random() < 0.6:
                    # With another first token, vLLM's own cache gives wrong KV before 0.32.
                    dropped = request.all_token_ids[request.num_computed_tokens :]
                    engine.add(name, [*dropped, *[7] * 8], 2, resumable=True)
                    self.seen["streamed inputs"] += 1
                else:
                    engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def _drain(self):
        self.allocation_failure_rate = 0
        # Where a second longest request fits, every request must end with no help from the server.
        roomy = all(e.pool.num_gpu_blocks > 2 * e.longest_blocks for e in self.engines)
        if roomy and self.fault_rate and self.rng.random() < 0.5:
            self.rng.choice(self.hosts).stall()
            self.seen["endless stalls"] += 1
            self._tick_until(lambda e: not e.scheduler.has_unfinished_requests(), 0)
        self._tick_until(lambda engine: not engine.busy and not engine.scheduler.requests, 0.2)
        self._recover()
        self.host.run_copies()
        self.host.pass_time(1)
        for engine in self.engines:
            engine.check_idle()
            assert all(each.scheduler_side.is_caching for each in engine.connectors), "it gave up"
        for host in self.hosts:
            self._check_index(host.cache.index)
        loaded = self.seen["loads"] - self.seen["failed loads"]
        self.seen.update({f"hits with {trait}": loaded for trait in self.traits})
        for trait, event in itertools.product(self.traits, _SURVIVED):
            self.seen[f"{event} with {trait}"] += self.seen[event] if loaded else 0

    def _tick_until(self, is_done, recovery_chance):
        for _ in range(_MAX_DRAIN_TICKS):
            if all(map(is_done, self.engines)):
                return
            self._tick(recovery_chance)
        raise AssertionError("an engine hangs")

    # What must hold

    def _note_storable_keys(self):
        for name, (engine, request, kv, limit) in list(self._storing.items()):
            step = engine.scheduler.hash_block_size
            for number, digest in enumerate(request.block_hashes[: limit // step], 1):
                self._storable.setdefault(digest[:KEY_BYTES], (kv, number * step))
            if request.is_finished() or len(request.block_hashes) >= limit // step:
                del self._storing[name]

    def _check_namespaces(self, engine, jobs):
        if jobs.updates.get(0, 0) != engine.updates:  # the ranks must refuse these
            return
        for job in *jobs.stores, *(job for job in jobs.loads if job.retrieve):
            namespace = (job.store if job in jobs.stores else job.retrieve).namespace.identity
            weights = engine.weights + self._changes.weights_of(job.adapter)
            known = self._weights_of.setdefault(namespace, weights)
            assert known == weights, "two sets of weights share a namespace"

    def _check_jobs(self, engine, jobs):
        for job in jobs.loads:
            assert job.request_id in self._may_load, f"{job.request_id} must not load"
            assert job.retrieve, "a hit was promised that could not be loaded"
        for job in jobs.stores:
            namespace, keys = job.store.namespace, job.store.keys
            parts = [host.part_of(namespace) for host in jobs.hosts] or [namespace]
            keys = [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]
            for group, *prefixes in zip(namespace.groups, *map(key_prefixes, parts), strict=True):
                for prefix in () if group.window_chunks else prefixes:
                    self._parent_of |= {prefix + b: prefix + a for a, b in itertools.pairwise(keys)}

    def _check_commit(self, store, rank, chunks, payload):
        expected, weights = [], self._weights_of[store.namespace.identity]
        rank_pages = self.engines[0].pages[rank]
        groups = self.engines[0].scheduler.kv_cache_config.kv_cache_groups
        rings = {
            pages.group for p in self.engines[0].pages for pages in p if pages.layer.kind == "ring"
        }
        numbers = [number for number in range(len(groups)) if number not in rings]
        for number, group, group_chunks in zip(
            numbers, store.namespace.groups, chunks, strict=True
        ):
            layers = [pages for pages in rank_pages if pages.group == number]
            for chunk in group_chunks:
                found = self._storable.get(store.keys[chunk * KEY_BYTES : (chunk + 1) * KEY_BYTES])
                assert found, f"chunk {chunk} is one that no request may store"
                if layers:
                    entries = [pages.entry(*found, group.entry_blocks) for pages in layers]
                    expected.append((np.stack(entries, axis=1) + weights).tobytes())
        assert payload == b"".join(expected), f"rank {rank} committed wrong KV for chunks {chunks}"

    def _check_index(self, index):
        assert not index.leased_entries, "a lease leaked"
        for key, entry in index.entries.items():
            assert not entry.leases and not entry.writing_shards, "a lease leaked"
            assert self._parent_of.get(key, key) in index.entries, "an entry has lost its parent"
