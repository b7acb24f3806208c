"""Nested arguments and results."""

import copy
import dataclasses
import pickle
import types
from collections import OrderedDict, namedtuple

import pytest
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

import confluir
from tests.helpers import assert_matches_eager, assert_same

Pair = namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str = "box"


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedBox:
    value: torch.Tensor
    label: str = "box"


def test_nested_containers_in_and_out():
    def source(pair, *rest, options, **others):
        total = pair.first + pair.second[0] + rest[0] + options["bias"] + others["extra"]
        return OrderedDict(sum=total, parts=[Pair(total * 2, None), (total.max(0),)])

    a, b, c, d, e = torch.randn(5, 3)
    assert_matches_eager(source, Pair(a, [b]), c, options={"bias": d, "name": "unused"}, extra=e)


@pytest.mark.parametrize("cls", [Box, SlottedBox, types.SimpleNamespace])
def test_objects_in_and_out(cls):
    x = torch.randn(3)
    executable = confluir.compile(lambda box: cls(value=box.value + 1, label="new"), (cls(value=x, label="box"),))
    result = executable(cls(value=x * 2, label="box"))
    assert (type(result), result.label) == (cls, "new")
    assert_same(result.value, x * 2 + 1)


def test_batch_encoding_in_and_model_output_out():
    def source(batch):
        return BaseModelOutput(last_hidden_state=batch.input_ids * 2, attentions=(batch["mask"] + 1,))

    batch = transformers.BatchEncoding({"input_ids": torch.arange(3), "mask": torch.ones(3)})
    result = confluir.compile(source, (batch,))(batch)
    assert (type(result), result.hidden_states) == (BaseModelOutput, None)
    assert_same(result, source(batch))


def test_constants_among_the_results():
    assert_matches_eager(lambda x: (None, x + 1, 3, 2.5, "text", True, x.dtype, [], {"shape": x.shape}), torch.randn(3))
    assert_matches_eager(lambda x: None, torch.randn(3))


def test_numbers_that_depend_on_the_inputs_come_back_as_numbers():
    def source(x):
        return x.shape[0] * 2, x.shape[0] / 2, x.shape[0] > 4, x.sum().item(), x.max().float().item(), x.shape

    assert_matches_eager(source, torch.arange(3), dynamic_shapes=[{0: "n"}], also=[(torch.arange(7),)])


def test_python_scalars_as_inputs():
    assert_matches_eager(
        lambda x, n, f, flag, mode: x * n + f if flag and mode else x, torch.randn(3), 2, 0.5, True, "a"
    )


def test_the_same_tensor_passed_twice_is_two_inputs():
    x, y = torch.randn(2, 3)
    assert_same(confluir.compile(lambda a, b: a - 2 * b, (x, x))(x, y), x - 2 * y)


def test_changes_to_containers_among_the_arguments_are_repeated():
    def source(history, memo, x):
        history.append(history.pop(0) + x)
        memo["last"] = x * 2
        del memo["stale"]
        return x + 1

    a, b, x = torch.randn(3, 4)
    assert_matches_eager(source, [a, b], {"stale": a, "kept": b}, x)


def test_the_example_arguments_are_left_alone():
    history, x = [], torch.zeros(3)
    confluir.capture(lambda history, x: history.append(x.add_(1)), (history, x))
    assert (history, x.tolist()) == ([], [0, 0, 0])


@pytest.fixture(scope="module")
def decoder():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)


def test_eager_goes_on_from_a_returned_cache(decoder):
    prompt, token = torch.tensor([[1, 2, 3]]), torch.tensor([[4]])
    cache = confluir.compile(decoder, (prompt,))(prompt).past_key_values
    expected = decoder(token, past_key_values=decoder(prompt).past_key_values).logits
    assert_same(decoder(token, past_key_values=cache).logits, expected)


def test_a_growing_cache_as_an_input(decoder):
    theirs = decoder(torch.tensor([[1]])).past_key_values
    ours, shapes = copy.deepcopy(theirs), torch.export.ShapesCollection()
    for layer in ours.layers:
        shapes[layer.keys] = shapes[layer.values] = {2: torch.export.Dim("past")}
    step = confluir.compile(decoder, (torch.tensor([[2]]),), {"past_key_values": ours}, dynamic_shapes=shapes)
    for token in torch.tensor([[[2]], [[3]], [[4]]]):
        result = step(token, past_key_values=ours)
        assert result.past_key_values is ours
        assert_same(result.logits, decoder(token, past_key_values=theirs).logits)
    assert ours.get_seq_length() == 4


def test_the_way_in_which_the_first_release_pickled_a_model_output():
    build = pickle.loads(b"cconfluir.frontends.torch.structure\n_unflattened\n.")
    assert build(BaseModelOutput, ["last_hidden_state"], {"last_hidden_state": 1}).last_hidden_state == 1
