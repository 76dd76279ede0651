"""The manual's recipe for prefill and decode nodes, on real NIXL over loopback."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.engine import inside
from tests.engine.harness import Host, prompt, same_output
from tests.support.servers import free_port

pytestmark = [pytest.mark.vllm, pytest.mark.full, pytest.mark.timeout(900)]

NIXL = Path(sys.prefix) / "extras" / "nixl"
MANUAL = (Path(__file__).parents[2] / "docs/vllm.md").read_text()


def recipe(url, kvshm_first, role):
    config = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    nixl, kvshm = members = config["kv_connector_extra_config"]["connectors"]
    nixl.update(kv_buffer_device="cpu", kv_role=role)
    kvshm["kv_connector_extra_config"] = {"kvshm.server_urls": url}
    members[:] = (kvshm, nixl) if kvshm_first else (nixl, kvshm)
    return config


def node(folder):
    assert NIXL.is_dir(), "run `make test-full`, which installs NIXL"
    return Host(
        folder,
        {
            "PYTHONPATH": str(NIXL),
            "UCX_NET_DEVICES": "lo",
            "UCX_TLS": "tcp,self",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        },
    )


def prefill(tokens):
    """What a proxy asks of the prefill node, and then passes to the decode node."""
    from vllm import SamplingParams

    extra = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
    sampling = SamplingParams(max_tokens=1, extra_args=extra)
    (output,) = inside.llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
    return output.num_cached_tokens, output.kv_transfer_params


def decode(tokens, params):
    """Also return how many tokens went through the model."""
    executor = inside.core().model_executor
    with mock.patch.object(executor, "execute_model", wraps=executor.execute_model) as execute:
        (reply,) = inside.generate([tokens], options=params)
    inside.settle()
    return reply, sum(call.args[0].total_num_scheduled_tokens for call in execute.call_args_list)


@pytest.mark.parametrize("kvshm_first", [False, True])
def test_a_prefill_node_hits_and_hands_the_right_kv_to_a_decode_node(
    llama, uncached, server, tmp_path, kvshm_first
):
    def start(host, role):
        return host.start(llama, kv_transfer_config=recipe(server.url, kvshm_first, role))

    expected, hits = uncached.ask(prompt(0)), []
    with (
        node(tmp_path / "prefill") as one,
        node(tmp_path / "decode") as two,
        start(one, "kv_producer") as prefiller,
        start(two, "kv_consumer") as decoder,
    ):
        for turn in "cold", "hit", "failed load":
            for engine in prefiller, decoder:
                engine.call(inside.reset_prefix_cache)
            if turn == "failed load":
                prefiller.call(inside.clear_before_each_load, server.url)
            hit, params = prefiller.call(prefill, prompt(0))
            reply, computed_tokens = decoder.call(decode, prompt(0), params)
            prefiller.call(inside.settle)
            assert computed_tokens == len(reply.tokens), "NIXL delivers the whole prompt"
            assert same_output(reply, expected), turn
            hits.append(hit)
    assert hits[:2] == [0, 768]
    assert any("a load failed" in line for line in prefiller.warnings)
