import pytest

import kvshm
from tests.engine.harness import prompt, same_output

pytestmark = [pytest.mark.vllm, pytest.mark.full, pytest.mark.timeout(600)]


def test_an_engine_hits_through_a_unix_socket(host, llama, tmp_path_factory):
    url = f"ipc://{tmp_path_factory.mktemp('s')}/kvshm.sock"
    with kvshm.serve("64MiB", host=url), host.start(llama, url) as engine:
        first, second = engine.ask(prompt(0)), engine.ask_afresh(prompt(0))
    assert (first.cached_tokens, second.cached_tokens) == (0, 768)
    assert same_output(second, first)
