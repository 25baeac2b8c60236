"""Errors that name the layer of a module which cannot work, or which failed."""

import itertools
import traceback

import torch
from torch import nn


def refuse_what_cannot_work(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if reason := _obstacle(layer):
            raise ValueError(f"`from_module` cannot use {_label(name, layer)}: {reason}")
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad and x.numel() and x.data_ptr()}
    for first, second in itertools.pairwise(sorted(trained, key=lambda name: trained[name].data_ptr())):
        x = trained[first]
        # Columns of one matrix lie between each other, and share nothing.
        if trained[second].data_ptr() < x.data_ptr() + (x.nbytes if x.is_contiguous() else 1):
            raise ValueError(
                f"`from_module` cannot keep {first!r} and {second!r} in one place in memory; "
                "to tie them, use one Parameter for both, and to keep them apart, clone one"
            )


def _obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.EmbeddingBag):
        return "its kernel does not batch over runs; use an Embedding and a sum"
    if isinstance(layer, nn.Embedding) and (layer.sparse or layer.max_norm is not None):
        return "`sparse` and `max_norm` do not work under torch.func; leave them out"
    if isinstance(layer, nn.RReLU | nn.AlphaDropout | nn.FeatureAlphaDropout):
        return "its random numbers have no keyed form; use LeakyReLU or Dropout"
    if isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
        return "its random numbers have no keyed form; use adaptive pooling"
    if isinstance(layer, nn.SyncBatchNorm | nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "it communicates between devices; use the plain layer"
    if isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod"):
        return "it is compiled; pass the module that it was made from, and give the sweep `compile=True`"
    if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
        return "its shapes are not known yet; call the module once first"
    for name, x in layer.named_parameters(recurse=False):
        if x.requires_grad and (x._backward_hooks or x._post_accumulate_grad_hooks):
            return (
                f"its {name!r} has a gradient hook, which params do not carry; remove it, and change the gradients "
                "by a transformation in fu.optim.chain, or mask the weight in `forward`"
            )
    if layer._backward_hooks or layer._backward_pre_hooks:
        return "backward hooks do not work under torch.func; remove them, and use an autograd.Function in `forward`"
    if getattr(layer, "track_running_stats", False):
        if isinstance(layer, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
            return "it writes its running statistics inside the kernel; leave `track_running_stats` out"
        if getattr(layer, "momentum", 0) is None:
            return "`momentum=None` reads the count of batches as a Python number; give it a momentum"
    if type(layer).__name__ == "_SpectralNorm" or hasattr(layer, "weight_u"):
        return "its power iteration does not batch over runs; use fu.nn.spectral_norm"
    return None


def name_the_layer(error: Exception, module: nn.Module) -> None:
    labels = {id(layer): _label(name, layer) for name, layer in module.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if inside := [labels[owner] for owner in owners if owner in labels]:
        error.add_note(f"This happened in {inside[-1]}.")


def _label(name: str, layer: nn.Module) -> str:
    return f"layer {name!r} ({type(layer).__name__})" if name else f"the module ({type(layer).__name__})"
