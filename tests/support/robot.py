"""A small tree with three levels, and the checks that tests make on it."""

import contextlib
import inspect
import warnings

import torch

from tensordict import TensorDict


def vec(start=0.0, n=3):
    return torch.arange(n, dtype=torch.float32) + start


def same(actual, expected):
    assert isinstance(actual, torch.Tensor), type(actual)
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    assert torch.equal(actual.detach(), expected), (actual, expected)


def robot(**kwargs):
    return TensorDict(
        {"time": vec(0), "arm": {"pos": vec(10), "gripper": {"force": vec(20)}}},
        batch_size=[3],
        **kwargs,
    )


ROBOT = {"time": 0, ("arm", "pos"): 10, ("arm", "gripper", "force"): 20}


def leaves(td):
    return set(td.keys(include_nested=True, leaves_only=True))


def all_keys(td):
    return set(td.keys(include_nested=True))


def is_robot(td):
    assert leaves(td) == set(ROBOT)
    for key, start in ROBOT.items():
        same(td.get(key), vec(start))


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        for category in (FutureWarning, DeprecationWarning, UserWarning):
            warnings.simplefilter("error", category)
        yield


@contextlib.contextmanager
def any_warning_allowed():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Boom(Exception):
    pass


def keyword_only(function, *names):
    parameters = inspect.signature(function).parameters
    for name in names:
        assert parameters[name].kind is inspect.Parameter.KEYWORD_ONLY, name


def defaults(function, **expected):
    parameters = inspect.signature(function).parameters
    assert {name: parameters[name].default for name in expected} == expected
