#include "numbers.h"
#include "products.h"

#include "attention.h"
#include "divergence.h"
#include "newton_schulz.h"
#include "nf4.h"
#include "pointwise.h"
#include "scan.h"
