#include "hashing.h"

#include <algorithm>
#include <string>

namespace psrt {
namespace {

// RFC 7693's constants.
constexpr uint64_t kStart[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
                                0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
// A round's order of words, a hexadecimal digit each.
constexpr uint64_t kOrders[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8, 0x905724afe1bc683d,
                                  0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0};
constexpr size_t kBlockBytes = 128;

uint64_t rotated(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }

void absorb(uint64_t (&state)[8], std::string_view block, uint64_t bytes_so_far, bool last) {
  uint64_t words[16] = {}, v[16];
  std::copy(block.begin(), block.end(), reinterpret_cast<char*>(words));
  std::copy_n(state, 8, v);
  std::copy_n(kStart, 8, v + 8);
  v[12] ^= bytes_so_far;
  v[14] ^= last ? ~uint64_t(0) : 0;
  for (int round = 0; round < 12; ++round)
#pragma GCC unroll 8
    for (int mix = 0; mix < 8; ++mix) {
      const int slant = mix / 4;  // four columns, then four diagonals
      uint64_t &a = v[mix % 4], &b = v[4 + (mix + slant) % 4], &c = v[8 + (mix + 2 * slant) % 4], &d = v[12 + (mix + 3 * slant) % 4];
      for (int half = 0; half < 2; ++half) {
        a += b + words[kOrders[round % 10] >> (60 - 8 * mix - 4 * half) & 15];
        d = rotated(d ^ a, half ? 16 : 32);
        c += d;
        b = rotated(b ^ c, half ? 63 : 24);
      }
    }
  for (int i = 0; i < 8; ++i) state[i] ^= v[i] ^ v[i + 8];
}

}  // namespace

uint64_t blake2b(std::string_view text, size_t digest_bytes) {
  uint64_t state[8];
  std::copy_n(kStart, 8, state);
  state[0] ^= 0x01010000 | digest_bytes;
  size_t done = 0;
  for (; text.size() - done > kBlockBytes; done += kBlockBytes) absorb(state, text.substr(done, kBlockBytes), done + kBlockBytes, false);
  absorb(state, text.substr(done), text.size(), true);
  return state[0] & ~uint64_t(0) >> (64 - 8 * digest_bytes);
}

uint64_t stream_key(uint64_t seed, std::string_view name, int64_t step, int64_t sender) {
  // What precedes a slash numbers the wrapper, which a resumed run may construct in another order.
  const std::string_view tensor = name.substr(name.find('/') + 1);
  return blake2b((std::to_string(seed) + '/' + std::to_string(step) + '/' + std::to_string(sender) + '/').append(tensor), 8);
}

}  // namespace psrt
