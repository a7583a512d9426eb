// How an array continues past its edges.
#pragma once
#include "../runtime/kernel.cuh"

enum Mode : i64 { REFLECT, CONSTANT, NEAREST, MIRROR, WRAP };  // As MODES in boundary.py.
