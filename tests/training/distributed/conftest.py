import pytest

from tests.models import random_sample


@pytest.fixture
def project(project):
    """Three steps on uneven rows, some of them mostly masked. In the last step and in validation, one rank has none."""
    shapes = ((91, 0), (3, 0), (41, 35), (6, 0), (17, 0), (33, 0), (70, 60), (6, 0), (35, 0))
    project.use_rows([random_sample(length, masked=masked) for length, masked in shapes], [random_sample(40)])
    project.steps = [project.train[:4], project.train[4:8], project.train[8:]]
    project.config["trainer"] |= {"gradient_clip_val": 0.5, "use_distributed_sampler": True}
    project.config["model"] |= {"lr_init": 200.0}
    project.config["data"] |= {"dataloader_shuffle_training": False}
    return project


@pytest.fixture
def real_adam(project):
    """With moments that matter, dropout, a decaying rate and shuffled epochs: all that a resume could get wrong."""
    project.config["trainer"] |= {"max_epochs": 2}
    project.config["model"] |= {"lr_init": 1e-2, "lr_final": 1e-3, "lr_period": 2, "adam_eps": 1e-3, "dropout": 0.1}
    project.config["data"] |= {"dataloader_shuffle_training": True}
    return project
