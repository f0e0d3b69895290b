"""The compiled path of GPUs without the Triton kernels, traced on a CPU."""

import pytest
from binary_runs import SWITCHING, scrambled_trainer
from runs import Lines, cpu_world

import train_gpt_binary as binary


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"activation": "swiglu", "mlp_groups": 2, "diff_attn": True}], ids=str)
def test_every_switch_equals_eager_and_nothing_compiles_on_the_clock(compiler, changes):
    options = SWITCHING | changes | {"attention": "sdpa", "micro_batch_tokens": 96, "max_wallclock_seconds": 1e9}
    compiled, eager, older_gpu = scrambled_trainer(**options), scrambled_trainer(**options), cpu_world()
    older_gpu.gpu, run = True, compiled.run
    run.ops = compiled.model.ops = binary.choose_ops(run.cfg, older_gpu, Lines())
    binary.warm_up(compiled)
    graphs = compiler.frame_count
    for step in range(8):
        moment = binary.schedule(run.cfg, step, step / 8)._replace(lr_scale=0.0)  # so that no sign can differ
        actual, expected = (trainer.step(moment).readback.read() for trainer in (compiled, eager))
        assert actual == pytest.approx(expected, rel=1e-5)
    exported = binary.decoded_model(run, binary.final_codes(compiled), untied=True)
    binary.best_temperature(run, exported, compiled.text, compiled.place)
    assert compiler.frame_count == graphs > 0
