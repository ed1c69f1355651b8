"""A sound mxfp4 quantizer in torch, for the other files here to spoil."""

import functools

import torch

import conformance

subject = functools.partial(conformance.subject, "quantize", "mxfp4", scale_rule="floor")


def quantize(x, ties_away=False):
    blocks = x.float().contiguous().unflatten(-1, (-1, 32))
    exponent = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True) >> 23
    scales = (exponent - 2).clamp(min=0)
    scaled = blocks.abs() * ((254 - scales) << 23).view(torch.float32)
    codes = sum((scaled >= midpoint).to(torch.uint8) for midpoint in (0.75, 1.75, 3.5))
    codes += sum((scaled >= tie if ties_away else scaled > tie).to(torch.uint8) for tie in (0.25, 1.25, 2.5, 5))
    codes = (codes | (blocks.signbit().to(torch.uint8) << 3)).masked_fill(exponent == 255, 0).flatten(-2)
    scales = scales.masked_fill(exponent == 255, 255).squeeze(-1).to(torch.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4), scales


def beyond(tensor, count):
    """The first `count` bytes after a contiguous tensor, reached by address as a kernel would."""
    address = tensor.data_ptr() + tensor.numel() * tensor.element_size()
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, count)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
