"""The command that lists the work for a new release of vLLM."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts import new_vllm

_POOL = '''
class BlockPool:
    def touch(self, blocks):
        """{docstring}"""
        blocks.count += 1  # {docstring}

    def free_blocks(self, blocks):
        blocks.count -= {step}
'''


def test_a_change_of_code_is_named_and_one_of_words_is_not(tmp_path):
    for number, release in enumerate(["old", "new"], 1):
        (folder := tmp_path / release / "v1/core").mkdir(parents=True)
        (folder / "block_pool.py").write_text(_POOL.format(docstring=release, step=number))
        (tmp_path / release / "envs.py").write_text(f"names = ['VLLM_PORT', 'VLLM_{number}']")
    variables, _, changed = new_vllm.changes(tmp_path / "old", tmp_path / "new", True).values()
    text = "\n".join(changed)
    assert variables == ["VLLM_2"]
    assert "BlockPool.free_blocks\n" in text and "+    blocks.count -= 2" in text
    assert "BlockPool.get_new_blocks (gone)" in text and "BlockPool.touch" not in text


@pytest.mark.vllm
def test_all_that_kvshm_relies_on_is_in_the_newest_release():
    newest = new_vllm.installed("{}.{}.0".format(*new_vllm.releases.NEWEST)) / "vllm"
    assert not any(new_vllm.changes(newest, newest, False).values())


@pytest.mark.vllm
@pytest.mark.full
@pytest.mark.timeout(600)
def test_it_lists_what_0_36_changed_and_nothing_to_classify():
    command = [sys.executable, "-m", "scripts.new_vllm", "0.36.0", "--since", "0.35.0"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert [line.endswith(": none") for line in lines[:4]] == [True] * 4, done
    assert "  KVConnectorBase_V1.checkpoint_prepare" in lines
    assert "  v1/core/sched/scheduler.py: Scheduler.schedule" in lines
    assert done.returncode == 1
