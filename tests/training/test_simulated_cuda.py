"""What torch does only on a GPU, simulated on the CPU: its guards, its graphs' memory and its queue of kernels."""

import contextlib
import logging
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from benchmarks.launches import rehearsing_cuda
from compress.core import devices
from compress.training import capturing, host_bound
from compress.training.muon import Muon
from compress.training.profiling import PHASES, Profile, advice
from compress.training.recording import Recording
from tests.helpers import Killed, fit, mlp, tiny_recipe, trainer_for

SUGGESTION = "Try train.cuda_graph: auto"


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with rehearsing_cuda():
        yield


def siren(*policies, **train):
    return tiny_recipe(*policies, task="siren", train={"epochs": 6} | train)


def test_steps_are_not_replayed_by_default():
    trainer = fit(siren())
    assert trainer.replays() == {
        "replayed": False,
        "replayed_steps": 0,
        "not_replayed_because": "train.cuda_graph is false",
    }


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_adams_guard_hears_of_no_capture(optimizer, monkeypatch):
    """On torch 2.10 to 2.12, Adam asks this before each step, and raises if the answer is yes."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    trainer, answers = trainer_for(siren(optimizer={"name": optimizer}, cuda_graph="auto")), []
    trainer.step.optimizer.register_step_pre_hook(lambda *_: answers.append(torch.cuda.is_current_stream_capturing()))
    trainer.fit(lambda: None)
    assert trainer.replays()["replayed"] and set(answers) == {False}


class SimulatedCuda:
    """CUDA graphs as of torch 2.12: cuBLAS keeps one workspace for the stream, and destroying any graph frees it."""

    def __init__(self, monkeypatch):
        self.workspace, self.capturing, self.graphs = None, None, []
        self.spoils_next_capture = False
        replay = Recording.replay

        def replay_with_cublas(recording):
            self.workspace = self.workspace or SimpleNamespace(owner=self.capturing)
            if self.capturing:
                self.capturing.workspace, self.capturing.calls = self.workspace, lambda: replay(recording)
            else:
                replay(recording)

        monkeypatch.setattr(Recording, "replay", replay_with_cublas)
        monkeypatch.setattr(capturing, "clear_cublas_workspaces", self.free_workspace)
        monkeypatch.setattr(capturing, "_side_stream", lambda device: None)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimulatedGraph(self))
        monkeypatch.setattr(torch.cuda, "graph", self.capture)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        for name in ("synchronize", "get_sync_debug_mode", "set_sync_debug_mode"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: None)

    def free_workspace(self):
        self.workspace = None

    @contextlib.contextmanager
    def capture(self, graph, *_, **__):
        self.capturing = graph
        yield
        self.capturing = None
        if self.spoils_next_capture:
            graph.calls, self.spoils_next_capture = lambda: None, False

    def trainer(self, recipe):
        trainer = trainer_for(recipe)
        trainer.step.replayer.captures = capturing.CudaCaptures(trainer.step.device)
        return trainer


class SimulatedGraph:
    def __init__(self, cuda):
        self.cuda, self.is_alive = cuda, True
        cuda.graphs.append(self)

    def pool(self):
        assert self.is_alive

    def replay(self):
        assert self.is_alive
        self.calls()

    def reset(self):
        self.is_alive = False
        self.cuda.free_workspace()


@pytest.fixture
def cuda(monkeypatch):
    return SimulatedCuda(monkeypatch)


TWO_KINDS_OF_STEP = tiny_recipe(data={"batch_size": 40}, train={"epochs": 6, "cuda_graph": "auto"})


def test_each_graph_has_a_workspace_in_its_own_pool_and_is_freed_when_training_ends(cuda):
    trainer = cuda.trainer(TWO_KINDS_OF_STEP)
    trainer.fit(lambda: None)
    assert len(cuda.graphs) == 2 and trainer.replays()["not_replayed_because"] is None
    assert all(graph.workspace.owner is graph and not graph.is_alive for graph in cuda.graphs)


def test_graphs_are_freed_when_training_fails(cuda):
    def save():
        if cuda.graphs:
            raise Killed

    with pytest.raises(Killed):
        cuda.trainer(siren(cuda_graph="auto", checkpoint_every="1 steps")).fit(save)
    assert [graph.is_alive for graph in cuda.graphs] == [False]


def test_a_rejected_graph_stays_until_the_others_go(cuda):
    cuda.spoils_next_capture = True
    trainer = cuda.trainer(TWO_KINDS_OF_STEP)
    list(trainer.steps())
    assert "first replay differed" in trainer.step.obstacle and trainer.progress["replayed_steps"]
    assert [graph.is_alive for graph in cuda.graphs] == [True, True]
    trainer.step.release_graphs()
    assert [graph.is_alive for graph in cuda.graphs] == [False, False]


def test_a_change_of_policies_frees_the_earlier_graphs(cuda):
    list(cuda.trainer(siren({"regularize": {}, "end": 3}, cuda_graph="auto")).steps())
    assert [graph.is_alive for graph in cuda.graphs] == [False, True]


def test_muons_loaded_step_counters_are_on_the_parameters_device():
    optimizer = Muon((model := mlp()).parameters())
    model(torch.ones(2, 10)).sum().backward()
    optimizer.step()
    resumed = Muon(mlp().to("meta").parameters())
    resumed.load_state_dict(optimizer.state_dict())
    assert {state["step"].device.type for state in resumed.state.values()} == {"meta"}


def test_a_run_that_began_without_fused_kernels_resumes_with_them():
    """MPS gets no fused optimizer, and a replayed step needs one."""
    first, second = trainer_for(siren()), trainer_for(siren(cuda_graph="auto"))
    list(islice(first.steps(), 2))
    saved = first.checkpoint_content()
    saved["training"]["stepper"]["optimizer"]["param_groups"][0]["fused"] = None
    second.resume_from(saved)
    list(second.steps())
    assert second.replays()["not_replayed_because"] is None


@pytest.mark.parametrize(
    ("train", "seconds_behind", "suggestions"),
    [
        ({}, 0.0, 1),
        ({}, 3.0, 0),
        ({"cuda_graph": "auto"}, 0.0, 0),
        ({"optimizer": {"name": "rmsprop"}}, 0.0, 0),
    ],
)
def test_a_run_that_is_bound_by_the_host_suggests_graphs(train, seconds_behind, suggestions, monkeypatch, caplog):
    """The host takes one second to launch a step, and the device ends `seconds_behind` later."""
    trainer, durations = trainer_for(siren(**train)), []
    monkeypatch.setattr(host_bound, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    monkeypatch.setattr(devices, "synchronize", lambda device: durations.append(seconds_behind))
    trainer.step.optimizer.register_step_pre_hook(lambda *_: durations.append(1.0))
    with caplog.at_level(logging.INFO, "compress"):
        trainer.fit(lambda: None)
    assert caplog.text.count(SUGGESTION) == suggestions


@pytest.mark.parametrize(
    ("train", "busy_share", "is_suggested"),
    [({}, 0.2, True), ({}, 0.9, False), ({"cuda_graph": "auto"}, 0.2, False), ({"compile": True}, 0.2, False)],
)
def test_a_profile_that_is_bound_by_the_host_suggests_graphs(train, busy_share, is_suggested):
    result = Profile(dict.fromkeys(PHASES, 1.0), 1.0, 1.0, 1.0, 0, 0, busy_share, None)
    assert (SUGGESTION in advice(result, trainer_for(siren(**train)))) == is_suggested
