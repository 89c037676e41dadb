// activation.py, for the CPU's threads. Include native.h first.
#pragma once
#include <math.h>

static inline float activate(const struct activation *activation, float gate, float up) {
    float limit = activation->limit > 0 ? activation->limit : INFINITY;
    up = (up > limit ? limit : up < -limit ? -limit : up) + (float)activation->offset;
    if (activation->function != CAPPED_SILU && gate > limit) gate = limit;
    float steep = activation->function == GELU_TANH ? 1.5957691216f * (gate + 0.044715f * gate * gate * gate)
                                                    : (float)activation->slope * gate;
    gate /= 1 + expf(-steep);
    return (gate > limit ? limit : gate) * up;
}
