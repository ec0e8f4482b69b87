"""torch's fused transformer kernels, which bypass the layers that a layerwise method replaces."""

from torch import nn


def disable_fused_transformers(network: nn.Module) -> None:
    """Make every transformer encoder in `network` call its layers in evaluation mode, as it does in training mode.

    The fused kernel reads `linear1.weight` without calling `linear1`, and an encoder with a padding mask switches
    to nested tensors, which support neither stacked weights nor gradient probes.
    """
    for module in network.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # read only to select the fused kernel
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
