// A whole job in one process, over real sockets: it must give the bits of a serial run, whatever connections it loses.
#include <arpa/inet.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "io/server_io.h"
#include "io/worker_io.h"
#include "support.h"

using namespace psrt;
using namespace psrt::testing;

namespace {

const std::vector<int> kLocalSizes = {2, 1, 1};
constexpr int kRanks = 4, kServers = 2, kConnections = 3, kSteps = 8;
constexpr int kSharingRank = 2;  // it has one connection to each server, with shared memory
constexpr double kPatience = 100;

template <class Condition>
void eventually(Condition condition) {
  for (const double deadline = monotonic() + kPatience; !condition(); usleep(500)) CHECK(monotonic() < deadline);
}

bool has_thread(const std::string& name) {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task"))
    if (std::string found; std::ifstream(task.path() / "comm") >> found && found == name) return true;
  return false;
}

// Every rank's values at every step, and the results of doing the codec's work in one thread.
struct Tensor {
  Tensor(const std::string& name, const LayoutSettings& settings, size_t length) : registration(registered(name, settings, length)) {
    const Layout& layout = *registration->steady->layout;
    const Topology topology(kLocalSizes);
    std::minstd_rand draw(length);
    const Bytes pool = Bytes::allocate(4 * (length + kSteps * kRanks));
    std::generate_n(pool.floats(), pool.size / 4, [&] { return float(draw() % 2001) - 1000; });
    std::vector<StateStore> states(kLocalSizes.size() + 1);
    for (int step = 0; step < kSteps; ++step) {
      const auto with_state = [&](StateStore& store, auto work) {
        const StateView view = store.begin(name, step, {}, {length}).view(length);
        return work(Run{name, step, {0, layout.chunks}, settings.server_feedback ? &view : nullptr, 1, {}});
      };
      for (int rank = 0; rank < kRanks; ++rank) values[step][rank] = pool.part(4 * (step * kRanks + rank), 4 * length);
      const Bytes result = expected[step] = Bytes::zeros(4 * length);
      if (!layout.transcodes()) {
        for (const Bytes& own : values[step])
          for (size_t i = 0; i < length; ++i) result.floats()[i] += own.floats()[i];
        continue;
      }
      std::vector<Contribution> parts;
      for (const auto [machine, ranks] : topology.machines_of({})) {
        const Bytes *first = &values[step][topology.first_rank(machine)], out = Bytes::allocate(layout.uplink.total_bytes);
        const std::vector<Bytes> sources(first, first + ranks);
        const int sender = machine;
        parts.push_back({out.part(0, with_state(states[machine], [&](const Run& run) { return layout.encode(run, sources, sender, out); })), ranks, machine});
      }
      with_state(states.back(), [&](const Run& run) {
        const Bytes out = Bytes::allocate(layout.downlink.total_bytes);
        layout.decode(run, out.part(0, layout.fold(run, parts, kRanks, out)), result);
      });
    }
  }

  RegistrationPtr registration;
  Bytes values[kSteps][kRanks], expected[kSteps];
};

struct Server {
  explicit Server(int number) : io(number, {3, kPatience, true}, 2, true) {
    Descriptor listener(checked(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket"));
    socklen_t length = sizeof loopback;
    CHECK(!bind(listener, address(), length) && !listen(listener, 64) && !getsockname(listener, address(), &length));
    io.sockets.listen(std::move(listener));
  }

  sockaddr* address() { return reinterpret_cast<sockaddr*>(&loopback); }

  ServerIo io;
  sockaddr_in loopback{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
};

struct Worker {
  explicit Worker(const WorkerSettings& settings)
      : core(std::make_shared<GuardedCore>(settings, std::make_shared<StateStore>(), std::make_shared<Counters>(), 3)), io(core, {1, kPatience, true}) {
    core->traces = core->watched = true;
  }

  std::shared_ptr<GuardedCore> core;
  WorkerIo io;
};

// It plays the parts of Python and of the scheduler.
class Job {
 public:
  struct Connection {
    int rank, server;
    LinkPtr at_worker, at_server;
  };

  Job(size_t partition_bytes, size_t credit) {
    const std::vector<Bytes> staging = {Bytes::zeros(32 << 20), Bytes::zeros(32 << 20)};
    for (int server = 0; server < kServers; ++server) servers.emplace_back(server);
    for (int rank = 0; rank < kRanks; ++rank)
      workers.emplace_back(WorkerSettings{rank == 1, rank < 2 ? staging : std::vector<Bytes>(), partition_bytes, credit});
    int ends[2];
    checked(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "socketpair");
    for (const int local : {0, 1}) {
      WorkerIo& io = workers[local].io;
      const LinkPtr link = io.sockets.keep("neighbour", true);
      io.add_local_link(1 - local, link);
      io.sockets.connect(link, Descriptor(ends[local]), "neighbour");
    }
    begin_epoch();
    for (int rank = 0; rank < kRanks; ++rank)
      for (int server = 0; server < kServers; ++server)
        for (int i = 0; i < (rank == kSharingRank ? 1 : kConnections); ++i) add_connection(rank, server);
  }

  void begin_epoch() {
    ++epoch_;
    for (Server& server : servers) server.io.begin_epoch(Topology(kLocalSizes), epoch_, {0, 1, 2, 3});
    for (int rank = 0; rank < kRanks; ++rank) workers[rank].io.begin_epoch({epoch_, kLocalSizes, rank, {0.6, 0.4}, false}, {0, 1});
  }

  void mend(const Connection& connection) {
    eventually([&] { return connection.at_worker->state() == Link::State::down; });
    dial(connection);
    begin_epoch();
  }

  void raise_failures() {
    for (Server& server : servers) server.io.events.throw_failure();
    for (Worker& worker : workers) worker.core->events.throw_failure();
  }

  void await(const TicketPtr& ticket) {
    eventually([&] { return raise_failures(), ticket->wait(0.1); });
    CHECK(!ticket->error() && ticket->finite());
  }

  std::deque<Server> servers;
  std::deque<Worker> workers;
  std::vector<Connection> connections;

 private:
  void add_connection(int rank, int server) {
    const std::string name = "connection " + std::to_string(connections.size());
    const Connection connection{rank, server, workers[rank].io.sockets.keep(name, true), servers[server].io.sockets.keep(name, false)};
    if (rank == kSharingRank) {
      const Bytes region = Bytes::zeros(kSharedRegionBytes);
      connection.at_worker->shared.attach(region, false, true);
      connection.at_server->shared.attach(region, true, true);
    }
    connection.at_server->number = rank;
    dial(connections.emplace_back(connection));
    workers[rank].io.add_server_link(server, connection.at_worker);
  }

  void dial(const Connection& connection) {
    const uint64_t before = connection.at_server->handshakes;
    Descriptor tcp(checked(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket"));
    CHECK(!connect(tcp, servers[connection.server].address(), sizeof(sockaddr_in)) || errno == EINPROGRESS);
    workers[connection.rank].io.sockets.connect(connection.at_worker, std::move(tcp), connection.at_worker->name);
    eventually([&] { return connection.at_server->handshakes > before; });
  }

  uint32_t epoch_ = 0;
};

// The others cannot finish a step before the caller has submitted it, so this meets rounds in flight.
void disturb(Job& job, int step) {
  if (step % 4 == 0) return job.begin_epoch();
  std::vector<const Job::Connection*> cut;
  for (const Job::Connection& connection : job.connections)
    if (connection.rank == step % kRanks && connection.server == step / 4 % kServers) cut.push_back(&connection);
  const Job::Connection& connection = *cut[step % cut.size()];
  eventually([&] { return connection.at_worker->state() == Link::State::up; });
  (step % 3 ? connection.at_worker : connection.at_server)->carrier()->close();
  job.mend(connection);
}

// Ranks give the tensors opposite priorities, so that small windows need grants.
void train(Job& job, int rank, const std::vector<Tensor>& tensors, bool disturbs) {
  for (int step = 0; step < kSteps; ++step) {
    std::vector<std::pair<TicketPtr, Bytes>> submitted;
    for (const Tensor& tensor : tensors) {
      if (disturbs && &tensor == &tensors.back()) {
        usleep(step * step * 2000);
        disturb(job, step);
      }
      const Bytes values = Bytes::copy_of(tensor.values[step][rank].view());
      const auto index = int64_t(submitted.size());
      job.workers[rank].core->submit({submitted.emplace_back(ticket_for(tensor.registration, values, rank < 2 ? index : -index), values).first});
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      job.await(submitted[i].first);
      CHECK(submitted[i].second.view() == tensors[i].expected[step].view());
    }
  }
}

void run(Job& job, const std::vector<Tensor>& dense, const std::vector<Tensor>& lossy) {
  std::atomic<int> running = 2 * kRanks;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kRanks; ++rank)
    for (const auto* tensors : {&dense, &lossy})
      threads.emplace_back([&, rank, tensors] {
        train(job, rank, *tensors, rank == kRanks - 1 && tensors == &lossy);
        --running;
      });
  // As Python's threads look on.
  for (; running; usleep(20'000)) {
    for (Server& server : job.servers) server.io.events.take_trace(), CHECK(server.io.sockets.take_messages().empty());
    for (Worker& worker : job.workers) worker.core->events.take_trace(), worker.core->with([](WorkerCore& core) { core.exchange().check(); });
  }
  for (std::thread& thread : threads) thread.join();

  for (Worker& worker : job.workers) eventually([&] { return worker.core->with([](WorkerCore& core) { return core.exchange().settled(); }); });
  for (const Job::Connection& connection : job.connections)
    eventually([&] { return !connection.at_worker->shared.lent() && !connection.at_server->shared.lent(); });
  CHECK(job.workers[kSharingRank].core->counters->shared_memory_bytes_sent);
  job.raise_failures();
}

}  // namespace

int main() {
  const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
  const auto descriptors_before = descriptors();
  const Format onebit{Kind::onebit, 256}, rotate{Kind::rotate, 256, 2};
  const Format threshold{Kind::threshold, 4096, 16, 1, 0, 0, 1, Norm::max, false, false, false, 1200};
  const std::vector<Tensor> dense = {{"large", {}, 300'001}, {"small", {}, 5}, {"empty", {}, 0}};
  std::vector<Tensor> lossy = {{"framed", compressed(threshold, threshold, true), 140'000}, {"rotated", compressed(rotate, rotate, true), 9'000}};
  {
    Job job(32 << 10, 2);
    run(job, dense, lossy);
  }

  // Its folds are long enough for the pool, and its partitions for the codec threads.
  lossy.insert(lossy.begin(), {"signs", compressed(onebit, onebit, true), 800'000});
  std::vector<TicketPtr> abandoned;
  {
    Job job(4 << 20, 4);
    run(job, dense, lossy);
    CHECK(has_thread("psrt-fold") && has_thread("psrt-codec"));
    for (int rank = 1; rank < kRanks; ++rank) {
      abandoned.push_back(ticket_for(dense[0].registration, Bytes::copy_of(dense[0].values[0][rank].view()), 0));
      job.workers[rank].core->submit({abandoned.back()});
    }
  }
  for (const TicketPtr& ticket : abandoned) CHECK(ticket->done() && ticket->error());
  CHECK(descriptors() == descriptors_before);
}
