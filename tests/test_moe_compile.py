"""The two compiled functions of the GPU's path, traced on a CPU."""

import pytest
from moe_runs import scrambled_trainer, take_step
from runs import Lines, cpu_world

import train_moe as moe


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [16, 64])
def test_every_switch_equals_eager_and_nothing_compiles_on_the_clock(compiler, tokens):
    options = {"attention": "sdpa", "micro_batch_tokens": tokens}
    compiled, eager, older_gpu = scrambled_trainer(**options), scrambled_trainer(**options), cpu_world()
    older_gpu.gpu, run = True, compiled.run
    run.ops = compiled.model.ops = moe.choose_ops(run.cfg, older_gpu, Lines())
    moe.warm_up(compiled)
    graphs = compiler.frame_count
    for step, (noise, boost) in enumerate([(0.5, 0.3), (0.5, 0.1), (0, 0.1), (0, 0)]):
        moment = {"noise": noise, "boost": boost, "muon_lr": 0.0, "adamw_lr": 0.0}
        assert take_step(compiled, step, **moment) == pytest.approx(take_step(eager, step, **moment), rel=1e-5)
    assert compiler.frame_count == graphs > 0
