// For many tokens: each token's weighted sum over its experts, in the router's order.
#include <turbomind/operands.cuh>
#include <turbomind/routing.cuh>

namespace turbomind {

struct Combine {
  struct Args {
    Routing routing;
    Activations results;  // [pair][column]
    Output y;
  };

  static DEVICE void run(const Args& args) {
    const Routing& routing = args.routing;
    const int token = blockIdx.x, octet = blockIdx.y * blockDim.x + threadIdx.x;
    if (8 * octet >= args.y.columns) return;
    Floats<8> sums = {};
    _Pragma("unroll 4") for (int choice = 0; choice < routing.top; ++choice) {
      const int pair = token * routing.top + choice;
      const bool here = routing.expert(pair) >= 0;
      Half8 result = {};
      load_if(here, result, args.results.row(pair) + octet);
      Floats<8> term = to_floats(result);
      term *= here ? routing.weights[pair] : 0;
      sums += term;
    }
    args.y.store(token, 8 * octet, sums);
  }
};

}  // namespace turbomind
