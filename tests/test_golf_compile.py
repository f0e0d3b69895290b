"""The compiled path of GPUs without the Triton kernels, traced on a CPU."""

import pytest
from golf_runs import scramble, small_run
from runs import Lines, cpu_world, documents

import train_gpt_golf as golf


@pytest.mark.slow
def test_the_loop_switch_equals_eager_and_nothing_compiles_on_the_clock(compiler):
    runs = [small_run(attention="sdpa", xsa_last_n=2, micro_batch_tokens=64) for _ in range(2)]
    older_gpu = cpu_world()
    older_gpu.gpu = True
    runs[0].ops = golf.choose_ops(runs[0].cfg, older_gpu, Lines())
    compiled, eager = (golf.Trainer(run, golf.Rows([documents(*[23, 5, 40, 2, 17] * 10)], 24)) for run in runs)
    for trainer in (compiled, eager):
        scramble(trainer.model)
    golf.warm_up(compiled)
    graphs, losses = compiler.frame_count, {}
    for step in range(4):  # each has other numbers of tokens in its passes
        for looped in (False, True):
            moment = golf.Moment(0.0, 0.9, 0.5, looped)
            actual, expected = (trainer.step(step, moment)[0].read() for trainer in (compiled, eager))
            assert actual == pytest.approx(expected, rel=1e-4)
            losses[looped] = actual[0]
        assert abs(losses[True] - losses[False]) > 1e-3
    assert compiler.frame_count == graphs > 0
