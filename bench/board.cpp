#include "board.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <numeric>
#include <thread>

#ifdef WELTER_HAS_CUDA
#include "base/cuda/runtime.hpp"
#endif

namespace welter::bench {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds kSettling{200};
constexpr milliseconds kWindow{2000};
constexpr milliseconds kLongestTick{1000};
constexpr double kBatchMicroseconds = 50'000;
constexpr double kMostReplaysInBatch = 200;

std::string pci_address([[maybe_unused]] Device device) {
  std::array<char, 32> address{};
#ifdef WELTER_HAS_CUDA
  cuda::check(cudaDeviceGetPCIBusId(address.data(), address.size(), device.cuda_index), "finding the GPU's address");
#endif
  return address.data();
}

/// NVML comes with the driver, but its header does not, so the few signatures are spelt out. Each returns 0 on success.
template <class... Arguments>
auto find(void* library, const char* name) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
}

}  // namespace

Board::Board(Device device) {
  void* nvml = device.is_cuda() ? dlopen("libnvidia-ml.so.1", RTLD_LAZY) : nullptr;
  if (nvml == nullptr) return;
  const auto start = find<>(nvml, "nvmlInit_v2");
  const auto read_driver = find<char*, unsigned>(nvml, "nvmlSystemGetDriverVersion");
  const auto open = find<const char*, void**>(nvml, "nvmlDeviceGetHandleByPciBusId_v2");
  if (start == nullptr || read_driver == nullptr || open == nullptr || start() != 0) return;
  std::array<char, 80> version{};
  if (read_driver(version.data(), version.size()) == 0) driver_ = version.data();
  // The GPU is looked up by its PCI address, since CUDA and NVML number their devices differently.
  if (open(pci_address(device).c_str(), &handle_) != 0) return;
  read_energy_ = find<void*, unsigned long long*>(nvml, "nvmlDeviceGetTotalEnergyConsumption");
}

std::optional<unsigned long long> Board::millijoules() const {
  unsigned long long total = 0;
  if (read_energy_ == nullptr || read_energy_(handle_, &total) != 0) return std::nullopt;
  return total;
}

/// The counter moves in steps some tens of milliseconds apart, so the window starts and ends on one.
std::optional<double> Board::watch() const {
  const auto next_tick = [&]() -> std::optional<unsigned long long> {
    const auto deadline = Clock::now() + kLongestTick;
    const auto before = millijoules();
    while (Clock::now() < deadline) {
      if (const auto now = millijoules(); now != before) return now;
    }
    return std::nullopt;
  };
  std::this_thread::sleep_for(kSettling);
  const auto first = next_tick();
  const auto start = Clock::now();
  std::this_thread::sleep_for(kWindow);
  const auto last = next_tick();
  if (!first || !last) return std::nullopt;
  return static_cast<double>(*last - *first) / std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

std::optional<Power> Board::measure(Stopwatch& stopwatch, const Recording& work) const {
  if (!has_energy_counter()) return std::nullopt;
  const int batch =
      static_cast<int>(std::clamp(kBatchMicroseconds / stopwatch.time(work, 1).front(), 1.0, kMostReplaysInBatch));
  // Reading the counter takes milliseconds, which the GPU must not spend idle.
  auto watts = std::async(std::launch::async, [this] { return watch(); });
  const auto start = Clock::now();
  int replays = 0;
  do {
    stopwatch.time(work, batch);
    replays += batch;
  } while (watts.wait_for(milliseconds{0}) != std::future_status::ready);
  const double microseconds = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  const std::optional<double> found = watts.get();
  if (!found) return std::nullopt;
  return Power{*found, microseconds / replays};
}

}  // namespace welter::bench
