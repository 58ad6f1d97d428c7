// Defines the launches that agenda.cuh declares.
#pragma once

#include "cuda/cache/merge.cuh"
#include "cuda/cache/planning.cuh"
