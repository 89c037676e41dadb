// activation.py, for the CPU's threads.
#pragma once
#include <math.h>

static inline float activate(float gate, float up) { return gate / (1 + expf(-gate)) * up; }
