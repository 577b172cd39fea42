// The constants of Hopper's cost model, for each card that it was fitted on. They are chosen so that the schedule with
// the least estimate is close to the fastest, and are not measurements. docs/internals/kernels.md says how.
#pragma once

namespace welter {

/// What it costs to decode one consumer's tile.
struct DecoderCosts {
  double busy;     ///< The time for which it keeps its SM busy.
  double latency;  ///< The time that it takes with the SM to itself.
  double power;    ///< The time that it adds to the whole GPU, whose clock falls as its work grows.
  double block;    ///< The time that each block needs once, to load the table.
  double cold;     ///< The time that a launch needs once, unless PDL lets it start early.
};

/// Times are in microseconds at the cards' peak clock.
struct FittedCosts {
  static constexpr double kMultiprocessors = 132;
  static constexpr double kMegahertz = 1980;

  double gigabytes_per_second;  ///< The card's peak bandwidth.
  bool overlaps_closely;        ///< Whether the memory's time hides nearly all of a computation that takes as long.
  DecoderCosts light;
  DecoderCosts huffman;

  // A block's pace, which is its time for one column tile.
  double tensor_cores_per_token;  ///< The time of the tensor cores for each token of a tile.
  double busy_per_token;          ///< How much each token adds to `busy`.
  double latency_per_token;       ///< How much each token adds to `latency`.
  double latency_per_neighbour;   ///< How much each consumer on the SM adds to `latency`.
  double waiting_per_token;       ///< A lone consumer waits so long for the other block of its pair.

  // The rings.
  double weights_latency;  ///< The time to refill a stage of weights.
  double weights_per_neighbour;
  double activations_latency;  ///< The time to refill a stage of activations.
  double activations_per_token;
  double activations_by_multicast;

  // The memory and the power limit.
  double crowding;         ///< How unevenly the blocks that start early spread over the SMs.
  double crowded_memory;   ///< The share by which that lengthens the time of the memory.
  double stragglers;       ///< The share of their computing that the last blocks do alone.
  double power_per_token;  ///< These two add to `power`.
  double power_per_byte;

  // Costs that do not grow with in_features. An *output* is one token of one consumer.
  double launch;
  double later_wave;
  double item;
  double item_per_output;
  double multicast;
  double fair_bytes;  ///< With more bytes in flight, some SMs starve others and finish first.
  double per_unfair_byte;
  double filling_a_stage;

  // Adding up the parts of a sum.
  double split;
  double split_per_output;
  double split_per_part;
  double split_past_two_parts;
  double chain_per_output;
  double stream_k;
  double stream_k_per_output;
  double stream_k_per_part_output;
};

inline constexpr FittedCosts kH100Costs{
    .gigabytes_per_second = 3352,
    .overlaps_closely = true,
    .light = {.busy = 0.098, .latency = 0.256, .power = 0.00061, .block = 0, .cold = 0.27},
    .huffman = {.busy = 0.234, .latency = 0.457, .power = 0.00127, .block = 0.0026, .cold = 0.51},
    .tensor_cores_per_token = 0.00241,
    .busy_per_token = 0.00139,
    .latency_per_token = 0.00036,
    .latency_per_neighbour = 0.126,
    .waiting_per_token = 0.00048,
    .weights_latency = 0.69,
    .weights_per_neighbour = 0.108,
    .activations_latency = 0.177,
    .activations_per_token = 0.00097,
    .activations_by_multicast = 0.4,
    .crowding = 0.965,
    .crowded_memory = 0.07,
    .stragglers = 0.47,
    .power_per_token = 6.32e-6,
    .power_per_byte = 5.88e-8,
    .launch = 0.46,
    .later_wave = 2.46,
    .item = 0.416,
    .item_per_output = 0.00295,
    .multicast = 0.47,
    .fair_bytes = 75000,
    .per_unfair_byte = 7.7e-6,
    .filling_a_stage = 0.11,
    .split = 0.45,
    .split_per_output = 0.0055,
    .split_per_part = 0.069,
    .split_past_two_parts = 0.18,
    .chain_per_output = 0.0076,
    .stream_k = 1.86,
    .stream_k_per_output = 0.00054,
    .stream_k_per_part_output = 0.003,
};

inline constexpr FittedCosts kH200Costs{
    .gigabytes_per_second = 4814,
    .overlaps_closely = false,
    .light = {.busy = 0.109, .latency = 0.316, .power = 0.000548, .block = 0, .cold = 0.158},
    .huffman = {.busy = 0.306, .latency = 0.741, .power = 0.000666, .block = 0.00218, .cold = 0.454},
    .tensor_cores_per_token = 0.00236,
    .busy_per_token = 0.00139,
    .latency_per_token = 0.000548,
    .latency_per_neighbour = 0.057,
    .waiting_per_token = 0.000211,
    .weights_latency = 0.498,
    .weights_per_neighbour = 0.207,
    .activations_latency = 0.242,
    .activations_per_token = 0.000908,
    .activations_by_multicast = 0.28,
    .crowding = 0.954,
    .crowded_memory = 0.232,
    .stragglers = 0.466,
    .power_per_token = 1.22e-6,
    .power_per_byte = 7.09e-8,
    .launch = 0.208,
    .later_wave = 2.56,
    .item = 0.194,
    .item_per_output = 0.00401,
    .multicast = 1.35,
    .fair_bytes = 48600,
    .per_unfair_byte = 1.47e-5,
    .filling_a_stage = 0.0588,
    .split = 0.335,
    .split_per_output = 0.00572,
    .split_per_part = 0.0362,
    .split_past_two_parts = 0.228,
    .chain_per_output = 0.00602,
    .stream_k = 1.45,
    .stream_k_per_output = 0.000305,
    .stream_k_per_part_output = 0.00294,
};

}  // namespace welter
