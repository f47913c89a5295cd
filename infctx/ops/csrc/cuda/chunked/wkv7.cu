// WKV7 as matmuls over chunks of 16 tokens, on tensor cores. chunk.h and state.h give the formulas.
// RESET_STATE, 0 or 1, says whether a reset loads a given matrix instead of zero.
#include "backward.h"
#include "forward.h"
#include "spans.h"
