"""More fused layers of common models. Each takes its spec's inputs, in their order."""

from vibegemm.kernels.ops.operator import Operator
from vibegemm.kernels.specs import load_spec

bias_residual = Operator(load_spec("bias_residual"))
bias_softmax = Operator(load_spec("bias_softmax"))
geglu = Operator(load_spec("geglu"))
relu_squared = Operator(load_spec("relu_squared"))
residual_layernorm = Operator(load_spec("residual_layernorm"))
softcap = Operator(load_spec("softcap"))
