// Gated DeltaNet's kernels, for which other models need not wait.
#include "numbers.h"
#include "products.h"

#include "delta_rule.h"
#include "deltanet_pointwise.h"
