#include "numbers.h"

#include "attention.h"
#include "pointwise.h"
#include "scan.h"
