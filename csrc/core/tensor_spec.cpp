#include "tensor_spec.h"

#include "frames.h"
#include "hashing.h"

namespace psrt {
namespace {

struct FormatRecord {
  uint64_t row_width;
  uint32_t block, keep;
  float threshold;
  uint16_t levels;
  uint8_t present, kind, bits, passes, norm, geometric, stochastic, rescaled, unused[2];
};

// The identity and the name follow as text, and then the ranks.
struct DeclarationHead {
  uint64_t lineage, length, seed;
  FormatRecord up, down;
  uint32_t chunk_length, owner_bytes, ranks;
  uint8_t dtype, op, move, averages, server_feedback, copies, may_shrink, relays, unused[4];
};

static_assert(sizeof(FormatRecord) == 32 && sizeof(DeclarationHead) == 112, "declarations are compared as bytes, so nothing is padded");

FormatRecord record_of(const std::optional<Format>& format) {
  if (!format) return {};
  const Format& f = *format;
  return {f.row_width, uint32_t(f.block), uint32_t(f.keep), f.threshold, uint16_t(f.levels), 1, uint8_t(f.kind), uint8_t(f.bits),
          uint8_t(f.passes), uint8_t(f.norm), f.geometric, f.stochastic, f.rescaled, {}};
}

std::optional<Format> format_of(const FormatRecord& r) {
  if (!r.present) return {};
  require(r.kind <= uint8_t(Kind::opaque) && r.norm <= uint8_t(Norm::power_of_two), "an unknown format");
  return Format{Kind(r.kind), r.block, r.bits, r.passes, r.keep, r.row_width, r.levels, Norm(r.norm),
                bool(r.geometric), bool(r.stochastic), bool(r.rescaled), r.threshold};
}

}  // namespace

TensorSpec::TensorSpec(std::string identity_, std::string name_, size_t owner_bytes, uint64_t lineage, std::vector<int32_t> ranks_,
                       LayoutPtr layout_, bool may_shrink)
    : identity(std::move(identity_)), name(std::move(name_)), owner(name.substr(0, owner_bytes)), lineage(lineage),
      ranks(std::move(ranks_)), may_shrink(may_shrink), layout(std::move(layout_)), point(name_point(name)), owner_point(owner == name ? point : name_point(owner)) {
  const Layout& l = *layout;
  FrameWriter writer;
  writer.put(DeclarationHead{lineage, l.length, l.seed, record_of(l.up), record_of(l.down), uint32_t(l.chunk_length), uint32_t(owner.size()),
                             uint32_t(ranks.size()), uint8_t(l.dtype), uint8_t(l.op), uint8_t(l.move), l.averages, l.server_feedback, l.copies, may_shrink, l.relays, {}});
  writer.put_text(identity).put_text(name);
  for (const int32_t rank : ranks) writer.put(rank);
  declaration = writer.bytes();
}

TensorPtr TensorSpec::declared(std::string_view declaration) {
  if (declaration.size() > kMaxDeclarationBytes) throw protocol_error("a tensor's description is too long");
  FrameReader reader(declaration);
  const auto head = reader.get<DeclarationHead>();
  const std::string_view identity = reader.get_text(), name = reader.get_text();
  std::vector<int32_t> ranks;
  for (uint32_t i = 0; i < head.ranks; ++i) ranks.push_back(reader.get<int32_t>());
  reader.expect_end();
  try {
    const LayoutSettings settings{Dtype(head.dtype), Op(head.op), bool(head.averages), bool(head.server_feedback), bool(head.copies),
                                  StateMove(head.move), head.length, head.chunk_length, head.seed, format_of(head.up), format_of(head.down),
                                  bool(head.relays)};
    return std::make_shared<TensorSpec>(std::string(identity), std::string(name), head.owner_bytes, head.lineage, std::move(ranks),
                                        std::make_shared<Layout>(settings), head.may_shrink != 0);
  } catch (const std::invalid_argument& error) {
    throw protocol_error("cannot aggregate " + in_quotes(name) + ": " + error.what());
  }
}

}  // namespace psrt
