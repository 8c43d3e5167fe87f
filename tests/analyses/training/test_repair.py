import numpy as np

from lyapcert.analyses.training import repair
from lyapcert.analyses.training.cegis import Trained, train
from lyapcert.core.budget import Budget
from lyapcert.inputs import load_network, load_problem
from tests.support.models import norm_model
from tests.support.searches import long_proof


def test_a_restart_whose_proof_was_too_long_is_proved_in_the_end(monkeypatch):
    problem, model = long_proof()
    problem, valid, capped = load_problem(problem), load_network(model), []

    def only_restarts(problem, network, **options):
        if network is not valid:
            return Trained(network, None, None, np.inf)
        capped.append(train(problem, network, **options))
        return capped[-1]

    monkeypatch.setattr(repair, "train", only_restarts)
    monkeypatch.setattr(repair, "_restarts", lambda *_: iter([valid]))
    monkeypatch.setattr(repair, "MODEST_PROOF", 10)
    flawed = load_network(norm_model(np.eye(6) / 2))
    repaired = repair.repair(problem, flawed, Budget(), seed=0, tune_controller=False)
    assert [trained.proved for trained in capped] == [False] and repaired.proved
