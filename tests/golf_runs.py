"""Helpers for the tests of train_gpt_golf.py and its shared blocks: small data, small models and launches."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import sentencepiece
import torch
import torch.distributed as dist

import train_gpt_golf as golf

SCRIPT = Path(golf.__file__).resolve()
BOS, VOCAB_SIZE = 1, 32
PATIENCE = 240  # seconds after which a launch counts as hung
SMALL = {
    **{"num_layers": 4, "model_dim": 16, "num_heads": 2, "num_kv_heads": 1, "mlp_mult": 2.0, "rope_dims": 4},
    **{"num_loops": 1, "loop_start": 1, "loop_end": 2, "parallel_start_layer": 3, "warmup_steps": 1},
    **{"iterations": 8, "max_wallclock_seconds": 0.0, "train_batch_tokens": 192, "checkpoint_every": 2},
    **{"train_seq_len": 16, "eval_seq_len": 16, "val_batch_tokens": 512, "gptq_calibration_batches": 8},
    **{"ttt_eval_seq_len": 16, "ttt_chunk_size": 8, "ttt_batch_size": 4, "ttt_lora_rank": 2, "ttt_lora_alpha": 4.0},
    **{"ttt_lora_lr": 0.003, "phased_ttt_prefix_docs": 6, "phased_ttt_num_phases": 2},
    **{"global_ttt_chunk_tokens": 32, "global_ttt_lr": 0.05},
}
# All that a launch sees of the environment, so that no variable of the user's becomes a setting.
MACHINE = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH") if name in os.environ}
MACHINE |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


# ---- Data


def sentence(rng, words):
    return " ".join(rng.choices(["a", "b", "c", "abc", "bad", "cab", "dead", "edge", "egg", "badge", "gag"], k=words))


def write_tokenizer(path, texts=None, **options):
    rng = random.Random(0)
    defaults = {"model_type": "bpe", "vocab_size": VOCAB_SIZE, "normalization_rule_name": "identity"}
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts or [sentence(rng, 20) for _ in range(50)]),
            model_writer=file,
            **defaults | {"pad_id": 0, "unk_id": 3, "num_threads": 1, "minloglevel": 2} | options,
        )
    return path


def write_data(folder):
    """Training shards that last for between four and five small steps, and 14 validation documents."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, tokenizer = random.Random(1), golf.Tokenizer(write_tokenizer(folder / "tokenizer.model"))

    def stream(texts):
        return np.array([token for text in texts for token in (BOS, *tokenizer.encode(text))])

    for number, size in enumerate((510, 420)):
        tokens = stream(sentence(rng, rng.randint(1, 25)) for _ in range(100))
        golf.write_shard(folder / f"fineweb_train_{number:06d}.bin", tokens[:size])
    texts = [sentence(rng, words) for words in (9, 1, 24, 5, 17, 3, 12, 20, 7, 2, 14, 10, 4, 6)]
    golf.write_shard(folder / "fineweb_val_000000.bin", stream(texts))
    facts = {"format_version": 1, "tokenizer": "tokenizer.model", "val_bytes": sum(map(len, texts))}
    golf.write_json(folder / "metadata.json", facts)
    return folder


def documents(*lengths, seed=0):
    """A stream of random documents with these numbers of tokens, BOS included."""
    rng = np.random.default_rng(seed)
    return np.concatenate([[BOS, *rng.integers(4, VOCAB_SIZE, length - 1)] for length in lengths]).astype(np.uint16)


# ---- In this process


def cpu_world():
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        return golf.World()


class Lines(list):
    """Stands in for a Log."""

    def __call__(self, line, console=True):
        self.append(line)

    def bar(self, title, done=0):
        return golf.tqdm(total=1, disable=True)


def small_run(world=None, **changes):
    cfg = golf.Settings(**SMALL | {"vocab_size": VOCAB_SIZE} | changes)
    tokenizer = mock.Mock(bos_id=BOS, vocab_size=cfg.vocab_size)
    return golf.Run(cfg, world or cpu_world(), Lines(), tokenizer, golf.Ops(), cfg.micro_batch_tokens or 4096)


@torch.no_grad()
def scramble(model, seed=0):
    """Moves every weight off its initial value, at which whole paths are switched off."""
    model.initialise()
    generator = torch.Generator().manual_seed(seed)
    for name, weights in model.named_parameters():
        spread = 0.5 * weights.shape[-1] ** -0.5 if name in golf.MATRICES else 0.3
        weights += spread * torch.randn(weights.shape, generator=generator)
    model.smear_gain.fill_(0.8)
    return model


def scrambled_model(run):
    return scramble(run.new_model()).requires_grad_(False)


def packed(tokens, longest):
    return golf.pack(golf.cut(tokens, BOS, longest), torch.device("cpu"))


@contextmanager
def recording():
    """Yields a list of every (place, loss) that gets scored, in order."""
    scored, add = [], golf.Tally.add

    def record(tally, places, losses):
        scored.extend(zip(places.tolist(), losses.tolist(), strict=True))
        add(tally, places, losses)

    with mock.patch.object(golf.Tally, "add", record):
        yield scored


# ---- In other processes


class Outcome(NamedTuple):
    statuses: list  # by rank
    stdout: str
    stderr: str

    def succeeded(self):
        assert set(self.statuses) == {0} and "Traceback" not in self.stderr, self.stderr
        return self

    def refusal(self):
        """The one message of a launch that failed on every rank."""
        messages = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        assert set(self.statuses) == {1} and len(messages) == 1 and "Traceback" not in self.stderr, self.stderr
        return messages[0]


@cache
def forks():
    """Processes that start with torch imported, which saves seconds on each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["golf_runs", "pytest", "torch._dynamo"])
    with mock.patch.dict(os.environ, MACHINE | {"PYTHONPATH": f"{SCRIPT.parent}:{Path(__file__).parent}"}):
        multiprocessing.forkserver.ensure_running()
    return context


def be_rank(main, before, folder, variables, arguments, output):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.argv = [SCRIPT.name, *arguments]
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(output / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if before:
        before()
    golf.launch(main)


def start_ranks(main, folder, ranks=None, variables=None, arguments=(), before=None):
    """Launches `main` as torchrun would, or as plain python if `ranks` is None. Each rank first calls `before`."""
    places = [{}]
    if ranks:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        places = [group | {"WORLD_SIZE": str(ranks), "RANK": str(i), "LOCAL_RANK": str(i)} for i in range(ranks)]
    with ExitStack() as stack:
        output, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for place in places:
            given = main, before, folder, MACHINE | (variables or {}) | place, arguments, output
            processes.append(process := forks().Process(target=be_rank, args=given))
            process.start()
            stack.callback(process.kill)
        deadline = time.monotonic() + PATIENCE
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        printed = [(output / name).read_text() for name in ("stdout", "stderr")]
        statuses = [process.exitcode for process in processes]
        assert None not in statuses, f"a rank hangs: {printed}"
        return Outcome(statuses, *printed)


def keep_result(function, arguments, world):
    Path(f"{world.rank}.pickle").write_bytes(pickle.dumps(function(world, *arguments)))


def on_ranks(ranks, function, *arguments):
    """What `function(world, *arguments)` returns on each gloo rank."""
    with tempfile.TemporaryDirectory() as folder:
        start_ranks(partial(keep_result, function, arguments), folder, ranks).succeeded()
        return [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(ranks)]


def stop_in_step(step, number, rank=0):
    """For `before`: one rank sends itself a signal during this step, counted from 1."""
    queue_step = golf.Training.queue_step

    def signalled(training):
        if training.step + 1 == step and training.run.world.rank == rank:
            os.kill(os.getpid(), number)
        queue_step(training)

    golf.Training.queue_step = signalled


def as_variables(settings):
    return {name.upper(): str(value) for name, value in settings.items()}


def command(ranks=None, script=SCRIPT):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks else []), str(script)]


def execute(line, folder, variables=None):
    """A launch through a fresh interpreter."""
    options = {"cwd": folder, "env": MACHINE | (variables or {}), "timeout": PATIENCE}
    done = subprocess.run(line, capture_output=True, text=True, **options)
    return Outcome([done.returncode], done.stdout, done.stderr)


class Job:
    """The run RUN_ID=test of a small model, in a working folder of its own."""

    def __init__(self, home, data):
        self.home, self.data, self.folder = home, data, home / "logs" / "test"
        self.artifact = self.folder / "final_model.ptz"
        home.mkdir(parents=True, exist_ok=True)

    def variables(self, **changes):
        return as_variables(SMALL | {"run_id": "test", "data_path": self.data} | changes)

    def launch(self, *arguments, ranks=None, before=None, **changes):
        return start_ranks(golf.main, self.home, ranks, self.variables(**changes), arguments, before)

    def train(self, *arguments, **options):
        self.launch(*arguments, **options).succeeded()
        return self

    def reopen(self, mode, ranks=None, **given):
        """Launches with the run's name and none of its settings."""
        return start_ranks(golf.main, self.home, ranks, as_variables({"run_id": "test", "mode": mode} | given))

    def evaluate(self, **options):
        earlier = set(self.home.glob("logs/*/eval_*.json"))
        self.reopen("eval", **options).succeeded()
        (path,) = set(self.home.glob("logs/*/eval_*.json")) - earlier
        return json.loads(path.read_text())

    def log(self):
        """The lines after the last copy of the source."""
        return self.folder.with_suffix(".txt").read_text().split("\n" + "=" * 100 + "\n")[-1].splitlines()

    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def metrics(self, name):
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row[name]) for row in rows if name in row]

    def checkpoint(self, step):
        return self.folder / f"checkpoint_{step:09d}.safetensors"

    def state(self, step=SMALL["iterations"]):
        return golf.unpack_tensors(self.checkpoint(step).read_bytes(), self.checkpoint(step), golf.RUN_VERSION)[0]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)
