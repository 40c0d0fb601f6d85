// The intrinsics of the instruction set being compiled.
//
// GCC takes most of a second to parse <immintrin.h>, in every file. Its parts refuse to be included unless its
// guard is defined. That is not a documented interface, so other versions get the whole header.
#pragma once

#if __GNUC__ == 12 && !defined(__clang__) && !defined(_IMMINTRIN_H_INCLUDED)
#define _IMMINTRIN_H_INCLUDED
// Each part needs those before it.
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#ifdef __AVX512F__
#include <avx512fintrin.h>
typedef unsigned int __mmask32;  // all that is needed of avx512vlintrin.h, the second longest part
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#include <avx512vlbwintrin.h>
#endif
#ifdef __AVX512VNNI__
#include <avx512vnniintrin.h>
#endif
#else
#include <immintrin.h>
#endif
