"""Other members for a MultiConnector."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from tests.simulation.adapters import adapter


class _Member(base.KVConnectorBase_V1, base.SupportsHMA):
    requires_kv_delivery = False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config):
        """vLLM 0.34 hashes a drafter's lookahead only if every member says so."""
        return True

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *_, **__):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _nothing
    save_kv_layer = wait_for_save = _nothing


class _Cutter(_Member):
    def _shorten(self, request):
        """As a prefill node's NIXL does to a recurrent model's prompt."""
        cut = (request.kv_transfer_params or {}).pop("cut", 0)
        if 0 < cut < request.num_prompt_tokens:
            del request.prompt_token_ids[-cut:], request._all_token_ids[-cut:]
            request.num_prompt_tokens -= cut
            request.max_tokens = 1
            adapter.cut_hashes(request, self._vllm_config, self._kv_cache_config)


class Shortener(_Cutter):
    def on_new_request(self, request):
        self._shorten(request)


class LateShortener(_Cutter):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self._shorten(request)
        return 0, False


class WithinTheStep(_Member):
    """Claims to load a request's first `loads` tokens during its first step."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (request.kv_transfer_params or {}).get("loads", 0), False


class Replying(_Member):
    """Returns parameters of its own, as a prefill node's NIXL does."""

    def request_finished(self, request, block_ids):
        return False, {"remote_host": "there"}

    request_finished_all_groups = request_finished
