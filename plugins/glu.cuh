// The activation of an FFN, which joins a neuron's two outputs. Defines: GELU (GeGLU in place of SwiGLU).
#pragma once
#include "common.cuh"

// SiLU is x * sigmoid(x). The tanh form of GELU is x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3)).
DEVICE float gelu_logit(float x) { return 1.5957691216057308f * x * fmaf(0.044715f * x, x, 1.f); }

DEVICE float glu_of(float gate, float up) { return gate * sigmoid(GELU ? gelu_logit(gate) : gate) * up; }
