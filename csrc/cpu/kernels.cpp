// Built once per instruction set, with PSRT_LEVEL as its namespace.
#include "low_rank.h"
#include "reduce.h"
#include "second_moment.h"
#include "transcode.h"

#define PSRT_QUOTE(name) #name
#define PSRT_NAME(name) PSRT_QUOTE(name)

namespace psrt::PSRT_LEVEL {

const Kernels kernels = {PSRT_NAME(PSRT_LEVEL), reduce, transcode, all_finite, grid_ranges, low_rank::multiply,
                         low_rank::orthonormalise, denoise, squared_norm};

}
