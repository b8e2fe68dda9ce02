// Time is contiguous. A few lanes of a warp share a piece of one row, and take one aligned vector
// each at every step. The inputs just before a vector are a second load, from L1.
#include <optional>

#include "causal_conv/relay.cuh"
#include "causal_conv/window.cuh"

namespace paddle_ops {
namespace {

// A vector is 16 bytes, or as many tokens as there are taps if that is more.
constexpr int vector_length(int element_bytes, int lags) {
  return std::max(16 / element_bytes, lags);
}

// Vectors that a lane loads before it uses the first; four are no faster. Backward with many taps
// does better to spend the registers on more threads, and to send ahead to L2.
constexpr int forward_in_flight(int lags) { return lags == kWideLags ? 1 : 2; }
constexpr int backward_in_flight(int lags) { return lags == kFewLags ? 2 : 1; }

constexpr int kMostThreads = 256;  // in a block of backward

// Backward's threads on an SM. More would spill.
constexpr int resident_threads(int element_bytes, int lags, Rows rows) {
  if (lags == kFewLags) return element_bytes == 2 && rows == Rows::kWhole ? 896 : 768;
  if (lags == kMostLags) return element_bytes == 2 && rows != Rows::kRagged ? 768 : 640;
  return 512;
}

template <Rows kRows, typename T, int N>
__device__ __forceinline__ void write(T* row, const Piece& piece, int offset,
                                      const Floats<N>& values) {
  const int begin = piece.begin - offset, end = piece.end - offset;
  if (kRows != Rows::kRagged || (begin <= 0 && end >= N)) {
    store(row + offset, narrow<T>(values));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i >= begin && i < end) store_one(row + offset + i, values[i]);
    }
  }
}

template <typename T, int kLags, Rows kRows>
__global__ void __launch_bounds__(kThreads)
    rows_forward_kernel(Pieces pieces, const Links* links, const __grid_constant__ ConvArgs args) {
  constexpr int N = vector_length(sizeof(T), kLags), kInFlight = forward_in_flight(kLags);
  const Piece piece(args, pieces, kRows == Rows::kRagged ? N : 1);
  const auto offset = [&](int i) -> int { return (i * blockDim.x + threadIdx.x) * N; };
  const auto inside = [&](int i) { return offset(i) < min(piece.end, pieces.span); };

  Window<T, N, kLags, kRows> windows[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    windows[i] =
        windows->at(piece.in<T>(args.x), piece.in(args, links), piece, offset(i), inside(i));
  }
  const auto taps = load_taps<T, kLags>(args, piece.channel);
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (!inside(i)) return;
    windows[i].trim(piece, offset(i));
    const Floats<N> z = windows[i].convolve(windows[i].inputs(), taps, args.width);
    write<kRows>(piece.in<T>(args.y), piece, offset(i), activate(args, z));
  }
}

// Adds up the teams of a block that has a whole channel, and writes the parameters' gradients.
template <int kLags>
__device__ __forceinline__ void write_channel_sums(const Filter& filter, const ConvGradients& grads,
                                                   const Taps<kLags>& dtaps) {
  extern __shared__ float4 vectors[];
  const auto of_team = reinterpret_cast<float (*)[kLags + 1]>(vectors);
  if (kLags == kWideLags) __syncthreads();  // the relay is done with this memory
  if (threadIdx.x == 0) {
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) of_team[threadIdx.y][lag] = dtaps.at[lag];
    of_team[threadIdx.y][kLags] = dtaps.bias;
  }
  __syncthreads();
  const int lag = threadIdx.y * blockDim.x + threadIdx.x;
  if (lag > kLags) return;
  float total = 0;
#pragma unroll 1
  for (int team = 0; team < blockDim.y; ++team) total += of_team[team][lag];
  if (lag == kLags && grads.dbias) store_element(grads.dbias, blockIdx.x, total);
  if (lag < filter.width && grads.dweight) {
    store_element(grads.dweight, filter.tap_index(blockIdx.x, lag), total);
  }
}

// Walks back in time, as relay.cuh describes.
template <typename T, int kLags, Rows kRows>
__global__ void __launch_bounds__(resident_threads(sizeof(T), kLags, kRows) / 2, 2)
    rows_backward_kernel(const __grid_constant__ ConvArgs args,
                         const __grid_constant__ ConvGradients grads, const Links* all_links,
                         Pieces pieces, Partials partials) {
  constexpr int N = vector_length(sizeof(T), kLags), kHalo = kLags - 1;
  constexpr int kInFlight = backward_in_flight(kLags);
  const Piece piece(args, pieces, kRows == Rows::kRagged ? N : 1);
  const int step = blockDim.x * N;
  const T *x = piece.in<T>(args.x), *dy = piece.in<T>(grads.dy);
  T* dx = piece.in<T>(grads.dx);
  const Links* links = piece.in(args, all_links);
  Taps<kLags> taps, dtaps = {};
  const auto send_for = [&](unsigned offset, unsigned end, int rows_on) {
    if (offset < end) prefetch_to_l2(x + rows_on * args.x.batch_stride + offset);
    if (offset < end) prefetch_to_l2(dy + rows_on * grads.dy.batch_stride + offset);
  };

  for (unsigned row = 0; row < pieces.group_rows; ++row) {
    const unsigned end = row < piece.rows ? max(piece.end, 0) : 0;
    if (kInFlight == 1) {
      // The loop below sends for the step after next, which leaves a row's first two.
      const int first = pieces.span - step + threadIdx.x * N;
      if (row == 0) send_for(first - step, end, 0);
      if (row + 1 < piece.rows) send_for(first, end, 1), send_for(first - step, end, 1);
    }
    Relay<kLags> relay;
    for (int top = pieces.span - step; top >= 0; top -= kInFlight * step) {
      const auto offset = [&](int i) -> int { return top - i * step + threadIdx.x * N; };
      const auto inside = [&](int i) { return static_cast<unsigned>(offset(i)) < end; };
      Window<T, N, kLags, kRows> windows[kInFlight];
      Packed<T, N> dys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        windows[i] = windows->at(x, links, piece, offset(i), inside(i));
        dys[i] = load_if<N>(inside(i), dy + offset(i));
      }
      if (kInFlight == 1) {
        send_for(offset(2), end, 0);
      } else if (kRows == Rows::kRagged && top == pieces.span - step && row + 1 < piece.rows) {
        send_for(threadIdx.x * 4 * N, end, 1);  // a short row's last round has few loads in flight
      }
      if (row == 0 && top == pieces.span - step) {
        // Rows of several pieces are never grouped, so only here can tokens follow the piece. If
        // none do, the row's first vector stands in: loads under a condition would stall, as above.
        const bool continues = pieces.span < end;
        const int after = continues ? pieces.span : -static_cast<int>(piece.index) * pieces.span;
        auto next = Window<T, kLags, kLags, kRows>{
            load<kLags>(x + after - (continues ? kLags : 0)), load<kLags>(x + after), {}, ~0u};
        if (next.kLinked) next.links = load<kLags>(links + after);
        auto next_dy = load<kLags>(dy + after);
        taps = load_taps<T, kLags>(args, piece.channel);
        if (continues) {
          Taps<kLags> counted_elsewhere = {};
          next.trim(piece, pieces.span, next_dy);
          const auto sent = next.backward(args, taps, next_dy, counted_elsewhere, false);
          relay.hold(Floats<kHalo>::from([&](int j) { return sent[j]; }));
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (top < i * step) break;
        if (inside(i)) windows[i].trim(piece, offset(i), dys[i]);
        auto dinput = windows[i].backward(args, taps, dys[i], dtaps, grads.dweight || grads.dbias);
        const auto received = relay.pass(Floats<kHalo>::from([&](int j) { return dinput[j]; }));
#pragma unroll
        for (int j = 0; j < kHalo; ++j) dinput[N + j] += received[j];
        const auto own = Floats<N>::from([&](int j) { return dinput[kHalo + j]; });
        if (grads.dx && inside(i)) write<kRows>(dx, piece, offset(i), own);
      }
    }
    x += args.x.batch_stride;
    dy += grads.dy.batch_stride;
    dx += grads.dx.batch_stride;
    links += args.length;
  }

  dtaps = team_sum(dtaps);
  if (pieces.block_per_channel) {
    write_channel_sums(args, grads, dtaps);
  } else if (threadIdx.x == 0 && piece.exists) {
    partials.store(args, piece.part, piece.channel, dtaps);
  }
}

int vector_length(const ConvArgs& args) {
  return vector_length(size_of(args.x.dtype), lags_for(args));
}

bool is_ragged(const ConvArgs& args) { return args.length % vector_length(args) != 0; }

int64_t vectors_per_row(const ConvArgs& args) {
  const int vector = vector_length(args);
  return ceil_div(args.length + (is_ragged(args) ? vector - 1 : 0), vector);
}

// The rows of a group must start alike within a vector.
bool can_group(const ConvArgs& args) { return args.x.batch_stride % vector_length(args) == 0; }

struct Plan {
  Pieces pieces;
  Launch launch;
};

int64_t busy_threads(const Gpu& gpu) { return gpu.sm_count * 384; }

// Vectors for each lane: fewer than `most` where the card would otherwise be left partly empty.
int steps_for(const Gpu& gpu, const ConvArgs& args, int most) {
  const int64_t vectors = args.batch * args.channels * vectors_per_row(args);
  return std::clamp<int64_t>(vectors / busy_threads(gpu), 1, most);
}

Pieces cut_rows(const ConvArgs& args, int lanes, int steps, int group_rows) {
  const int64_t vectors = vectors_per_row(args), per_row = ceil_div(vectors, lanes * steps);
  const int span = round_up(ceil_div(vectors, per_row), lanes) * vector_length(args);
  return Pieces::of(args, per_row, span, group_rows);
}

// Short rows get fewer lanes, so that each lane still has all its loads in flight. The widest
// filters can spare no idle lanes at the end of a longer row, so there the teams are small.
Plan plan_forward(const Gpu& gpu, const ConvArgs& args) {
  const int steps = steps_for(gpu, args, forward_in_flight(lags_for(args)));
  const int64_t needed = ceil_div(vectors_per_row(args), steps);
  const int lanes = needed <= kWarpSize ? needed : (lags_for(args) == kWideLags ? 4 : kWarpSize);
  const Pieces pieces = cut_rows(args, lanes, steps, 1);
  return {pieces, pieces.launch(lanes, kThreads)};
}

// Whether so many lanes would idle at a row's end that half the team does better. The widest
// filters are bound by instructions, and feel it sooner.
bool idles(const ConvArgs& args, int lanes) {
  const int64_t vectors = vectors_per_row(args), idle = round_up(vectors, lanes) - vectors;
  return idle * (lags_for(args) == kWideLags ? 16 : 5) > vectors;
}

// For the shuffles, a team here is a power of two. Fewer steps repay a piece's sums too little, and
// more leave a longer tail of blocks, as larger blocks do.
Plan plan_backward(const Gpu& gpu, const ConvArgs& args) {
  const int64_t vectors = vectors_per_row(args);
  const int steps = steps_for(gpu, args, args.width > kFewLags ? 24 : 8);
  const int in_flight = backward_in_flight(lags_for(args));
  int lanes = lanes_for(ceil_div(vectors, std::min(steps, in_flight)), kWarpSize);
  while (lanes > 4 && idles(args, lanes) && steps > in_flight) lanes /= 2;
  const int64_t wanted = can_group(args) ? lanes * steps / vectors : 1;
  const int rows = rows_per_group(args, wanted, busy_threads(gpu) / lanes);
  const Pieces pieces = cut_rows(args, lanes, steps, rows);
  return {pieces, pieces.launch(lanes, 2 * kWarpSize)};
}

// A small call gives each channel to one block, which saves the launch that adds up partial sums.
// That wins while a lane has at most 16 steps, or 4 if the channels are too few to fill the card,
// or 8 if there are a few waves of blocks, since the last may be nearly empty.
std::optional<Plan> plan_whole_channels(const Gpu& gpu, const ConvArgs& args) {
  const int64_t vectors = vectors_per_row(args);
  const int lags = lags_for(args);
  const int64_t resident =
      gpu.sm_count * resident_threads(size_of(args.x.dtype), lags, Rows::kLinked);
  const int threads =
      std::clamp<int64_t>(resident / args.channels, kThreads, kMostThreads) / kWarpSize * kWarpSize;
  const int64_t wanted =
      std::max(threads / args.batch, ceil_div(vectors, backward_in_flight(lags)));
  const int lanes = lanes_for(std::min(vectors, wanted), kWarpSize);
  const int64_t rows = ceil_div(args.batch, threads / lanes), steps = ceil_div(vectors, lanes);
  const bool fills_card = args.channels >= 2 * gpu.sm_count;
  const int teams = round_up(ceil_div(args.batch, rows), kWarpSize / lanes);
  const int64_t waves = ceil_div(args.channels * teams * lanes, resident);
  const int most_steps = !fills_card ? 4 : (waves > 1 && waves <= 4 ? 8 : 16);
  if (rows * steps > most_steps || (rows > 1 && !can_group(args)) ||
      (fills_card && args.batch * lanes < kWarpSize) ||
      (lags == kWideLags && waves > 4 && idles(args, lanes))) {
    return std::nullopt;
  }
  Pieces pieces = Pieces::of(args, 1, steps * lanes * vector_length(args), rows);
  pieces.block_per_channel = true;
  return Plan{pieces,
              {dim3(args.channels), dim3(lanes, teams), teams * (lags + 1) * sizeof(float)}};
}

// Tiles lose least in float32, so there many taps in ragged rows are not worth their compile time.
constexpr bool takes_ragged(int element_bytes, int lags) {
  return element_bytes == 2 || lags == kFewLags;
}

template <typename T, int kLags, typename F>
void dispatch_kind(const ConvArgs& args, const Links* links, F&& f) {
  const std::integral_constant<int, kLags> lags;
  if constexpr (kLags <= kMostLags) {
    if (links) return f(Tag<T>(), lags, std::integral_constant<Rows, Rows::kLinked>());
  }
  if constexpr (takes_ragged(sizeof(T), kLags)) {
    if (is_ragged(args)) return f(Tag<T>(), lags, std::integral_constant<Rows, Rows::kRagged>());
  }
  f(Tag<T>(), lags, std::integral_constant<Rows, Rows::kWhole>());
}

// Calls f(Tag<T>, lags, Rows).
template <typename F>
void dispatch_rows(const ConvArgs& args, const Links* links, F&& f) {
  dispatch_float(args.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (args.width <= kFewLags) return dispatch_kind<T, kFewLags>(args, links, f);
    if (args.width <= kMostLags) return dispatch_kind<T, kMostLags>(args, links, f);
    dispatch_kind<T, kWideLags>(args, links, f);
  });
}

}  // namespace

// Every row must lie within its vectors as the contiguous result's does. The last must end with
// one, so that no load reaches past the tensor.
bool rows_take(const ConvArgs& args, const Signal& other, bool linked) {
  const int vector = vector_length(args);
  const int64_t per_batch_row = args.channels * args.length;
  const auto in_step = [&](const Signal& signal) {
    return is_aligned(signal.data, 16) &&
           (args.channels == 1 || (signal.channel_stride - args.length) % vector == 0) &&
           (args.batch == 1 || (signal.batch_stride - per_batch_row) % vector == 0) &&
           (!is_ragged(args) || (signal.channel_stride >= 0 && signal.batch_stride >= 0));
  };
  if (is_ragged(args) && (linked || !takes_ragged(size_of(args.x.dtype), lags_for(args))))
    return false;
  return args.width <= (linked ? kMostLags : kWideLags) && args.dilation == 1 && in_step(args.x) &&
         in_step(other) && args.batch * per_batch_row % vector == 0;
}

void rows_forward(const Gpu& gpu, const ConvArgs& args) {
  const Links* links = make_links(gpu, args, 0);
  const Plan plan = plan_forward(gpu, args);
  dispatch_rows(args, links, [&](auto tag, auto lags, auto rows) {
    launch(rows_forward_kernel<typename decltype(tag)::type, lags(), rows()>, gpu, plan.launch,
           plan.pieces, links, args);
  });
}

Partials rows_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const Links* links = make_links(gpu, args, head_length(args));
  const std::optional<Plan> whole =
      args.initial_states ? std::nullopt : plan_whole_channels(gpu, args);
  Plan plan = whole ? *whole : plan_backward(gpu, args);
  if (lags_for(args) == kWideLags) {
    const dim3 block = plan.launch.block;
    plan.launch.shared_bytes = block.x * block.y * RelayInShared::kPitch * sizeof(float);
  }
  const auto partials =
      whole ? Partials() : Partials::allocate(gpu, args, plan.pieces.parts() + head_parts(args));
  dispatch_rows(args, links, [&](auto tag, auto lags, auto rows) {
    launch(rows_backward_kernel<typename decltype(tag)::type, lags(), rows()>, gpu, plan.launch,
           args, grads, links, plan.pieces, partials);
  });
  return partials;
}

}  // namespace paddle_ops
