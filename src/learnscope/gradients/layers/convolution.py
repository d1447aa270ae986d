"""Convolutions and transposed convolutions. Each group counts as additional positions."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.gradients.layers.base import LayerAdapter, register_layer_adapter

_TRANSPOSED_FUNCTIONS = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


@register_layer_adapter
class ConvolutionAdapter(LayerAdapter):
    @classmethod
    def find_modules(cls, name: str, module: nn.Module) -> dict[str, Any]:
        return {name: module} if isinstance(module, nn.modules.conv._ConvNd) else {}

    def to_matrix(self, weight: Tensor) -> Tensor:
        return (self._swap_channels(weight) if self.module.transposed else weight).flatten(1)

    def project_inputs(self, inputs: Tensor, basis: Tensor) -> Tensor:
        # Convolving with the basis avoids unfolding the input.
        module, (kernel, bias) = self.module, self.split_basis(basis)
        kernels = kernel.repeat(module.groups, 1).unflatten(1, (-1, *module.kernel_size))
        bias = None if bias is None else bias.repeat(module.groups)
        inputs = inputs.to(basis.dtype)
        if not module.transposed:
            return self._move_channels_last(module._conv_forward(inputs, kernels, bias))
        convolve = _TRANSPOSED_FUNCTIONS[len(module.kernel_size) - 1]
        geometry = module.stride, module.padding, module.output_padding, module.groups
        projected = convolve(inputs, self._swap_channels(kernels), bias, *geometry, module.dilation)
        return self._move_channels_last(projected)

    def project_outputs(self, gradient: Tensor, basis: Tensor) -> Tensor:
        group_bases = basis.T.reshape(self.module.groups, -1, len(basis))
        return self._move_channels_last(gradient.to(basis.dtype)) @ group_bases

    def _swap_channels(self, weight: Tensor) -> Tensor:
        """Convert between the weight layouts of a convolution and a transposed convolution."""
        return weight.unflatten(0, (self.module.groups, -1)).transpose(1, 2).flatten(0, 1)

    def _move_channels_last(self, values: Tensor) -> Tensor:
        positions = values.flatten(-len(self.module.kernel_size))
        return positions.unflatten(-2, (self.module.groups, -1)).mT
