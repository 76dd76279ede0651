"""vLLM's real scheduler and the real connector, around a model whose KV is a hash of the prefix.

A step checks every block that attention would read, and a block is poisoned as soon as it is free.
Where vLLM would itself mix the KV of two sets of weights or two adapters, the request goes on
unchecked, and writes values that are right for nobody.
"""

import collections
import functools
import zlib
from dataclasses import dataclass, field

import numpy as np

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput

from kvshm.connector.vllm.compat.wrapping import ours_in
from kvshm.connector.vllm.step_messages import Jobs
from tests.simulation.adapters import adapter
from tests.simulation.core import Core
from tests.simulation.pages import UNDRAFTED, Pages
from tests.simulation.ranks import Rank, adapter_weights
from tests.simulation.recurrent import RunningState
from tests.simulation.server import POISON

FIRST_OUTPUT_TOKEN = 1000  # the token sampled at position p is this plus p
_MIXED = 1 << 50


def prefix_hashes(tokens, salt):
    """For each position, a number that depends on every token up to it."""
    mixed = (np.array(tokens) + 4096 * np.arange(1, len(tokens) + 1)) * 0x2545F4914F6CDD1D
    return np.cumsum((mixed ^ mixed >> 29) * 0x1B03738712FAD5C9) + zlib.crc32(repr(salt).encode())


@dataclass
class _Sequence:
    kv: np.ndarray
    computed_tokens: int
    known_tokens: int
    drafted_tokens: int  # up to which the drafter's KV is final
    weights: int  # with its adapter's
    may_be_stale: bool  # it may have started from what vLLM's own cache has of earlier ones
    is_mixed: bool = False
    states: dict = field(default_factory=dict)  # by the id of a recurrent layer's pages

    def mix(self):
        if not self.is_mixed:
            self.kv, self.is_mixed = self.kv + _MIXED, True


class Engine:
    def __init__(self, host, config, layers_by_rank, spare_blocks=200, nodes=None):
        """`nodes` has each rank's place in `host.hosts`. The scheduler is on `host` itself."""
        self.nodes = nodes or [0] * len(layers_by_rank)
        self.host, self.config, self.seen = host, config, host.seen
        config.simulated_runtime = host.runtime
        self.lookahead = getattr(config, "num_hash_lookahead_tokens", 0)
        cache_configs = configs.plan_caches(config, layers_by_rank, spare_blocks)
        self.scheduler = configs.make_scheduler(config, cache_configs)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.longest_blocks = configs.longest_request_blocks(config, cache_configs[0])
        self.workers, self.ranks, self.pages = [], [], []
        for rank, cache_config in enumerate(cache_configs):
            self._add_worker(rank, cache_config, layers_by_rank[rank])
        self.has_stale_cache = False  # vLLM's own may hold KV of other weights or adapters
        self.unwarned = set()  # requests that were there at a change which no call announced
        self._noted_weights = self.computed_tokens = 0
        self.core = Core(self)
        self.on_jobs = lambda jobs: None
        self.jobs = []  # those of every step
        self.copy_chance = 1.0
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._in_flight = collections.deque()
        self._sequences, self._weights_of = {}, {}
        self._freed = []
        self._watch_pool()

    def add(self, name, prompt, *arguments, **options):
        request = configs.make_request(self.scheduler, name, prompt, *arguments, **options)
        self.scheduler.add_request(request)
        return request

    @property
    def weights(self):
        return int(self.ranks[0].model.weight)

    @weights.setter
    def weights(self, value):
        """A write with no call."""
        for rank in self.ranks:
            rank.model.weight.fill_(value)
        self.note_weights()

    @property
    def updates(self):
        """How often the first rank takes its weights to have changed."""
        (connector,) = ours_in(self.workers[0])
        return connector.worker_side._weights.report.updates

    def note_weights(self):
        self.has_stale_cache |= self.weights != self._noted_weights and self.computed_tokens > 0
        self._noted_weights = self.weights

    @property
    def connectors(self):
        """kvshm's, in the scheduler."""
        members = getattr(self.scheduler.connector, "_connectors", [self.scheduler.connector])
        return [member for member in members if hasattr(member, "is_kvshm")]

    @property
    def busy(self):
        return bool(self._in_flight) or self.scheduler.has_requests()

    def step(self):
        self.poison_freed()
        if scheduled := self.scheduler.has_requests():
            for name, request in self.scheduler.requests.items():
                if not request.num_computed_tokens:  # one under way keeps the KV that it has
                    self._weights_of[name] = self.weights
            output = self.scheduler.schedule()
            everyone = getattr(
                output.kv_connector_metadata, "metadata", [output.kv_connector_metadata]
            )
            for jobs in (jobs for jobs in everyone if isinstance(jobs, Jobs)):
                self.jobs.append(jobs)
                self.on_jobs(jobs)
            self.computed_tokens += output.total_num_scheduled_tokens
            self.seen["preemptions"] += len(output.preempted_req_ids)
            self._in_flight.append((output, self._execute(output)))
        if len(self._in_flight) >= (self.config.max_concurrent_batches if scheduled else 1):
            self._collect_step()

    def collect_steps(self):
        while self._in_flight:
            self._collect_step()

    def _collect_step(self):
        output, result = self._in_flight.popleft()
        self.scheduler.update_from_output(output, result)
        for name in result.kv_connector_output.finished_recving or ():
            self.seen["loads"] += 1
            self.seen["failed loads"] += name in self.scheduler.failed_recving_kv_req_ids
        if self.config.speculative_config and not self.config.scheduler_config.async_scheduling:
            drafts = [[0] * self.host.rng.randint(0, 3) for _ in result.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))
        self.poison_freed()

    def poison_freed(self):
        self._poison([b for b in self._freed if not b.ref_cnt and b.block_hash is None])
        self._freed.clear()

    def poison_all(self):
        self._poison(self.pool.blocks)

    def check_idle(self):
        assert not self.scheduler.requests
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1, "a block leaked"
        assert not any(block.ref_cnt for block in self.pool.blocks if not block.is_null)

    def _add_worker(self, rank, cache_config, layers):
        config = configs.changed(self.config, parallel_config={"rank": rank})
        config.simulated_runtime = self.host.hosts[self.nodes[rank]].runtime
        if config.parallel_config.nnodes > 1:
            config.parallel_config.node_rank = self.nodes[rank]
        tensors = configs.allocate(config, cache_config)
        self.workers.append(make_worker(config, cache_config))
        self.workers[-1].register_kv_caches(tensors)
        self.ranks.append(Rank(config, self.workers[-1]))
        self.pages.append([])
        for number, group in enumerate(cache_config.kv_cache_groups):
            for name in group.layer_names:
                words = tensors[name].view(torch.int64).numpy()[:, 0]
                words[:] = POISON
                self.pages[-1].append(self._pages(rank, name, layers[name], number, words))

    def _pages(self, rank, name, layer, group, words):
        """Ranks that hold the same heads get the same tag."""
        parallel = self.config.parallel_config
        heads = {"mla": 1, "recurrent": parallel.world_size}.get(layer.kind, configs.KV_HEADS)
        tensor_ranks = parallel.tensor_parallel_size
        alike = tensor_ranks // heads if not tensor_ranks % heads else 1
        tag = zlib.crc32(f"{rank // alike} {name}".encode())
        turns = 1 if layer.kind == "recurrent" else parallel.decode_context_parallel_size
        return Pages(layer, group, words, tag, self.lookahead * layer.is_draft, rank % turns, turns)

    def _watch_pool(self):
        free_blocks, get_new_blocks = self.pool.free_blocks, self.pool.get_new_blocks

        def free(blocks, *arguments, **options):
            self._freed += (blocks := list(blocks))
            free_blocks(blocks, *arguments, **options)

        def allocate(*arguments, **options):
            self._poison(blocks := get_new_blocks(*arguments, **options))
            return blocks

        def reset(reset_prefix_cache=self.pool.reset_prefix_cache):
            is_emptied = reset_prefix_cache()
            # A request that outlives the reset computes with its old adapter again.
            requests = self.scheduler.requests.values()
            self.has_stale_cache &= not is_emptied or any(each.lora_request for each in requests)
            return is_emptied

        self.pool.free_blocks, self.pool.get_new_blocks = free, allocate
        self.pool.reset_prefix_cache = reset

    def _poison(self, blocks):
        if ids := [block.block_id for block in blocks]:
            ids = np.array(ids)
            for rank_pages in self.pages:
                for pages in rank_pages:
                    pages.words[ids] = POISON

    def _execute(self, output):
        """The hooks in a model runner's order. Copies go on between any two."""
        self._poison([self.pool.blocks[number] for number in output.new_block_ids_to_zero or ()])
        for copy in getattr(output, "kv_cache_block_copies", None) or ():
            for pages in (pages for rank_pages in self.pages for pages in rank_pages):
                pages.words[copy.dst_block_id] = pages.words[copy.src_block_id]
        self.poison_freed()
        for worker in self.workers:
            worker.handle_preemptions(output.kv_connector_metadata)
            worker.bind_connector_metadata(output.kv_connector_metadata)
            worker.start_load_kv(None)
        self.host.run_copies(self.copy_chance)
        self._admit(output)
        for name in output.num_scheduled_tokens:
            self._take_weights(name)
        spans = {name: self._advance(name, output) for name in output.num_scheduled_tokens}
        sampled = [self._forward(output, name, *span) for name, span in spans.items()]
        for worker in self.workers:
            adapter.finish_forward(worker)
        if any(pages.layer.is_draft for rank_pages in self.pages for pages in rank_pages):
            self.host.run_copies(self.copy_chance)
            self._draft(spans)
        for worker in self.workers:
            worker.wait_for_save()
        self.host.run_copies(self.copy_chance)
        results = [report(worker, output, sampled) for worker in self.workers]
        return self._aggregator.aggregate(results) if len(results) > 1 else results[0]

    def _admit(self, output):
        cached = output.scheduled_cached_reqs
        starts = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        for name, start in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            if name in getattr(cached, "resumed_req_ids", ()):
                starts[name] = start
        for name, start in starts.items():
            request = self.scheduler.requests[name]
            assert (
                self._weights_of[name] == self.weights or request.resumable or name in self.unwarned
            ), f"{name} began from a hit of earlier weights"
            weights = self._weights_of[name] + adapter_weights(request.lora_request)
            kv, earlier = self.kv_of(request) + weights, self._sequences.get(name)
            may_be_stale = self.has_stale_cache and self.config.cache_config.enable_prefix_caching
            self._sequences[name] = _Sequence(
                kv, start, request.num_tokens, start, weights, may_be_stale
            )
            if start and request.resumable and earlier and earlier.is_mixed:
                self._sequences[name].mix()

    def _take_weights(self, name):
        """A step computes with what the ranks have now, and loads an adapter that they lack."""
        weights, sequence = self.weights, self._sequences[name]
        if lora := self.scheduler.requests[name].lora_request:
            if lora.lora_int_id not in self.ranks[0].adapters:
                self.core.model_executor.on_each_rank(lambda rank: rank.add_lora(lora))
            weights += self.ranks[0].adapters[lora.lora_int_id]
        if weights != sequence.weights:
            self.seen["requests that span a change"] += not sequence.is_mixed
            self.has_stale_cache = True
            sequence.mix()

    def _check(self, name, compute, where):
        """`compute` writes a layer's KV, and says whether all that it read was right."""
        sequence = self._sequences[name]
        if not compute() and not sequence.is_mixed:
            assert sequence.may_be_stale, f"{name} read wrong KV at token {where}"
            self.seen["stale hits of vLLM's own"] += 1
            sequence.mix()
            compute()

    def kv_of(self, request):
        positions = range(request.num_tokens, self.config.model_config.max_model_len + 16)
        tokens = [*request.all_token_ids, *(FIRST_OUTPUT_TOKEN + p for p in positions)]
        if request.prompt_embeds is not None:
            for position, embedded in enumerate(request.prompt_embeds.sum(1).long().tolist()):
                if not (request.prompt_is_token_ids and request.prompt_is_token_ids[position]):
                    tokens[position] = embedded + 1
        for image in request.mm_features:
            tokens[image.mm_position.offset] += zlib.crc32(image.identifier.encode())
        return prefix_hashes(tokens, request.cache_salt)

    def _advance(self, name, output):
        """Where the step starts and ends for a request, and where its accepted tokens do."""
        sequence = self._sequences[name]
        drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
        accepted = self.host.rng.randint(0, drafts) if drafts else 0
        self.seen["rejected drafts"] += drafts - accepted
        start = sequence.computed_tokens
        end = start + output.num_scheduled_tokens[name]
        sequence.computed_tokens = end - drafts + accepted
        return start, end, accepted

    def _forward(self, output, name, start, end, accepted):
        sequence = self._sequences[name]
        valid = sequence.computed_tokens
        for pages, table in self._layers(name, of_drafter=False):
            if pages.layer.kind == "recurrent":
                self._recur(output, name, pages, table, start, end, accepted)
            else:
                self._attend(name, pages, table, start, valid, end)
        if valid < sequence.known_tokens:
            return []
        return [FIRST_OUTPUT_TOKEN + position for position in range(valid - accepted, valid + 1)]

    def _recur(self, output, name, pages, table, start, end, accepted):
        sequence = self._sequences[name]
        state = sequence.states.setdefault(id(pages), RunningState(pages, start))
        drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
        values = functools.partial(self._values, name, pages, sequence.computed_tokens, end)
        where = f"{start}, in a recurrent layer"
        self._check(name, lambda: state.forward(table, values(), start, drafts), where)
        if checkpoint := adapter.checkpoint(self.scheduler, output, name, pages.group, start):
            tokens, block_id = checkpoint
            pages.words[block_id] = values()[tokens - 1]
            self.seen["checkpoints"] += 1
        state.accept(accepted)
        has_copied = state.copy_after_sampling(table, sequence.computed_tokens)
        self.seen["copies after sampling"] += has_copied

    def _project(self, name, start):
        """A drafter of DFlash's kind. What it drafts in the middle of a prompt is thrown away."""
        sequence = self._sequences[name]
        for pages, table in self._layers(name, of_drafter=True):
            values = pages.values(sequence.kv, sequence.computed_tokens)
            pages.project(table, values, start, self.config.num_lookahead_tokens)
            if len(values) >= sequence.known_tokens:
                holds = functools.partial(pages.holds, table, values)
                self._check(name, holds, f"{len(values)}, in its drafter")

    def _draft(self, spans):
        """It knows the prompt and one sampled token, so its last positions may be guesses."""
        longest = self.config.model_config.max_model_len - 3
        is_skipped = adapter.may_skip_drafter(self.config)
        is_skipped &= any(end > longest for _, end, _ in spans.values())
        self.seen["skipped drafters"] += is_skipped
        for name, (start, end, _) in spans.items():
            if configs.is_projecting(self.config):
                self._project(name, start)
                continue
            sequence = self._sequences[name]
            valid = sequence.computed_tokens
            final = min(valid, max(sequence.known_tokens, valid + 1) - self.lookahead)
            first, final = sequence.drafted_tokens, max(final, sequence.drafted_tokens)
            sequence.drafted_tokens = final
            for pages, table in self._layers(name, of_drafter=True):
                if is_skipped:
                    pages.fill(table, start, end, UNDRAFTED)
                else:
                    self._attend(name, pages, table, first, final, end)

    def _layers(self, name, of_drafter):
        tables = [np.array(ids) for ids in self.scheduler.kv_cache_manager.get_block_ids(name)]
        for pages in (pages for rank_pages in self.pages for pages in rank_pages):
            if pages.layer.is_draft == of_drafter:
                yield pages, tables[pages.group]

    def _attend(self, name, pages, table, start, valid, end):
        values = functools.partial(self._values, name, pages, valid, end)
        where = f"{start}, in a {pages.layer.kind} layer"
        self._check(name, lambda: pages.attend(table, values(), start), where)

    def _values(self, name, pages, valid, end):
        values = pages.values(self._sequences[name].kv, end)
        values[valid:] = POISON
        return values


def make_worker(config, cache_config):
    return KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)


def report(worker, output, sampled):
    """What a rank sends back at the end of a step."""
    connector_output = KVConnectorOutput(
        **adapter.transfer_results(worker, output.finished_req_ids),
        invalid_block_ids=worker.get_block_ids_with_load_errors(),
        kv_connector_worker_meta=worker.build_connector_worker_meta(),
    )
    worker.clear_connector_metadata()
    return ModelRunnerOutput(
        **adapter.request_order(list(output.num_scheduled_tokens)),
        sampled_token_ids=sampled,
        kv_connector_output=connector_output,
    )
