// A libFuzzer target for all that parses a peer's bytes. Only an Error or a lack of memory may come out of a core.
// Its last argument is the corpus, a folder that it seeds itself. test_native_core.py builds and runs it.
#include <filesystem>
#include <fstream>

#include "fuzz_job.h"
#include "io/zmtp.h"

using namespace psrt;
using namespace psrt::testing;

namespace {

const std::vector<LayoutSettings> kCodecs = codecs();

// Each frame gets memory of its exact size, so that reading past its end is reported.
template <class Core>
void play(Core&& core, std::string_view events) {
  const auto take = [&](size_t bytes) {
    const std::string_view taken = events.substr(0, bytes);
    events.remove_prefix(taken.size());
    return Bytes::copy_of(taken);
  };
  while (events.size() >= sizeof(Event)) {
    const auto event = FrameReader(take(sizeof(Event)).view()).get<Event>();
    const Bytes header = take(event.header_bytes), payload = take(event.payload_bytes);
    core.handle(event.from % kSenders, header, payload);
  }
}

std::string decoded(std::string_view bytes, size_t most) {
  zmtp::Decoder decoder;
  while (!bytes.empty() && !decoder.broken) {
    size_t taken = 0;
    for (const iovec& room : decoder.room()) taken += bytes.copy(static_cast<char*>(room.iov_base), std::min(room.iov_len, most - taken), taken);
    CHECK(taken);
    decoder.received(taken);
    bytes.remove_prefix(taken);
  }
  FrameWriter summary;
  summary.put(decoder.broken).put_text(decoder.peer.value_or("nobody"));
  for (const std::vector<Bytes>& frames : decoder.messages) {
    summary.put(frames.size());
    for (const Bytes& frame : frames) summary.put_text(frame.view());
  }
  return summary.bytes();
}

// A changed format rarely meets payloads of its own size by chance, so this makes them, and `noise` then damages them.
void fold_declared(std::string_view input, uint8_t choice) {
  FrameReader reader(input);
  const std::string_view declaration = reader.get_text(), noise = input.substr(4 + declaration.size());
  const TensorPtr tensor = TensorSpec::declared(declaration);
  const Layout& layout = *tensor->layout;
  const Range chunks{layout.chunks - std::min<uint32_t>(layout.chunks, 1 + choice % 2), layout.chunks};
  if (layout.elements(chunks) > Server::kMostElements || layout.uses_plugin()) return;
  const bool has_grid = layout.uplink.format.kind == Kind::grid || layout.downlink.format.kind == Kind::grid;
  if (has_grid && layout.length > Server::kMostElements) return;
  const Bytes ranges = has_grid ? Bytes::allocate(4 * (layout.length / kMinRotation + 1)) : Bytes();
  std::fill_n(ranges.floats(), ranges.size / 4, 0.25f);
  const Run run{tensor->name, 0, chunks, nullptr, 1, ranges};
  const Bytes values = sample_values(layout.plain.most_bytes(chunks), choice), room = Bytes::allocate(layout.uplink.most_bytes(chunks));
  const Bytes payload = Bytes::copy_of(room.part(0, layout.encode(run, {values}, 0, room)).view());
  for (size_t i = 0; i < std::min(noise.size(), payload.size); ++i) payload.data[choice & 2 ? payload.size - 1 - i : i] ^= noise[i];

  Server server(false);
  for (const int64_t step : {0, 1})  // the second reads the first's residual
    for (const uint8_t rank : {0, 2}) {
      const bool gives = !(choice & (rank ? 4 : 8));
      const Offer offer{step * kRoundsPerOperation, step, 1, chunks, 0, gives ? int32_t(payload.size) : -1};
      FrameWriter push(FrameKind::push, server.core.epoch());
      server.handle(rank, push.put(PushHead{0, 0, 1, 0}).put(offer).put_text(declaration).frame(), gives ? payload : Bytes());
    }
  const std::vector<ServerCore::Outgoing> results = server.core.drain();
  CHECK(!results.empty());
  FrameReader answer(results.back().message.header.view());
  answer.get_head();
  const bool is_paired = answer.get<ResultHead>().spans && answer.get<Span>().paired;
  const Bytes result = Bytes::copy_of(results.back().message.payload.joined().view());
  try {
    is_paired ? layout.decode_pair(run, {{payload, 2, 0}, {result, 1, 1}}, values) : layout.decode(run, result, values);
  } catch (const std::invalid_argument&) {
    CHECK(!noise.empty());
  }
}

void write_seeds(const std::filesystem::path& folder) {
  size_t count = 0;
  const auto write = [&](uint8_t target, size_t choice, const std::string& bytes) {
    std::ofstream(folder / ("seed" + std::to_string(count++)), std::ios::binary) << char(target) << char(choice) << bytes;
  };
  for (size_t codec = 0; codec < kCodecs.size(); ++codec) {
    for (const size_t cut_after : {SIZE_MAX, 14 + codec}) {
      const std::vector<std::string> events = recorded_job(kCodecs[codec], cut_after);
      for (uint8_t target = 0; target < events.size(); ++target) write(target, codec, events[target]);
    }
    const auto declare = [&](const LayoutSettings& settings, size_t length) {
      write(kDeclaration, 1, FrameWriter().put_text(registered("a", settings, length)->steady->declaration).bytes());
    };
    declare(kCodecs[codec], 4200);
    // A peer may pair any two formats.
    for (LayoutSettings mixed : kCodecs) {
      if (!mixed.up || !kCodecs[codec].up || mixed.server_feedback || mixed.relays) continue;
      mixed.down = kCodecs[codec].down;
      mixed.server_feedback = kCodecs[codec].server_feedback;
      declare(mixed, 300);
    }
  }
  write(kDecoder, 6, zmtp::greeting("DEALER", "me") + zmtp::prefix(zmtp::kMore, 1) + "h" + zmtp::prefix(0, 5000) + std::string(5000, 'p') +
                         zmtp::prefix(zmtp::kCommand, 5) + "\4PING" + zmtp::prefix(0, 0));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  if (const char* last = (*arguments)[*count - 1]; std::filesystem::is_directory(last)) write_seeds(last);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 2) return 0;
  const uint8_t target = data[0] % kTargets, choice = data[1];
  const std::string_view input(reinterpret_cast<const char*>(data) + 2, size - 2);
  try {
    if (target == kDecoder) CHECK(decoded(input, 1 + choice) == decoded(input, SIZE_MAX));
    else if (target == kDeclaration) fold_declared(input, choice);
    else if (target == kServerCore) play(Server(), input);
    else play(Rank(target, kCodecs[choice % kCodecs.size()], new_staging()), input);
  } catch (const Error&) {
  } catch (const std::bad_alloc&) {
  }
  return 0;
}
