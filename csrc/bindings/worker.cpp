// The worker's core, and the thread that drives it in a job with peers. Every call lets go of the GIL before it locks.
#include "../io/worker_io.h"
#include "drivers.h"

namespace psrt {
namespace {

using Core = const Handle<GuardedCore>&;
using Worker = const Handle<WorkerIo>&;
using CountersHandle = Handle<Counters>;

template <class Work>
auto ask(Core core, Work work) {
  return without_gil([&] { return core->with(work); });
}

template <class Work>
void tell(Core core, Work work) {
  without_gil([&] { core->change(work); });
}

// For a job of one, and for a simulator.
struct Collector : WorkerCore::Sink {
  std::vector<std::tuple<bool, int, Bytes, Bytes>> frames;

  void to_server(int server, Message message, uint64_t) override { frames.emplace_back(true, server, message.header, message.payload.joined()); }
  void to_local_rank(int local_rank, Bytes frame) override { frames.emplace_back(false, local_rank, frame, Bytes()); }
};

nb::tuple take_news(Core core) {
  core->events.throw_failure();
  const News news = core->has_news() ? ask(core, [](WorkerCore& own) { return own.take_news(); }) : News();
  nb::list tasks, meetings, demands;
  for (const TaskPtr& task : news.tasks) tasks.append(TaskHandle{task});
  for (const auto& [name, round] : news.meetings) meetings.append(nb::make_tuple(text_of(name), round));
  for (const auto& [tensor, round, step, scale] : news.demands) demands.append(nb::make_tuple(bytes_of(tensor->identity), round, step, scale));
  return nb::make_tuple(tasks, meetings, demands);
}

// Those that have waited for `seconds`, or for that share of their limits; the nearest to its limit first.
nb::list stalls(Core core, double now, double timeout, double seconds, double share, size_t most) {
  std::vector<Pending> all = ask(core, [](WorkerCore& own) { return own.pending(); });
  for (Pending& one : all) one.timeout = one.timeout ? one.timeout : timeout;
  const auto is_young = [&](const Pending& one) { return now - one.submitted_at < std::min(seconds, share * one.timeout); };
  all.erase(std::remove_if(all.begin(), all.end(), is_young), all.end());
  std::stable_sort(all.begin(), all.end(), [](const Pending& a, const Pending& b) { return a.submitted_at + a.timeout < b.submitted_at + b.timeout; });
  all.resize(std::min(all.size(), most));
  nb::list found;
  for (const Pending& one : all) found.append(nb::make_tuple(bytes_of(one.tensor->identity), one.round, now - one.submitted_at, one.timeout, one.servers));
  return found;
}

nb::object oldest(Core core) {
  const std::vector<Pending> all = ask(core, [](WorkerCore& own) { return own.pending(); });
  const auto first = std::min_element(all.begin(), all.end(), [](const Pending& a, const Pending& b) { return a.submitted_at < b.submitted_at; });
  return all.empty() ? nb::none() : nb::object(nb::make_tuple(all.size(), text_of(first->tensor->name), first->submitted_at));
}

void bind_events(nb::class_<Handle<GuardedCore>>& core) {
  core.def("submit", [](Core self, const std::vector<TicketHandle>& handles) {
        std::vector<TicketPtr> tickets;
        for (const TicketHandle& handle : handles) tickets.push_back(handle.pointer);
        self->submit(tickets);
      })
      .def("begin_epoch", [](Core self, const Epoch& epoch) { tell(self, [&](WorkerCore& own) { own.begin_epoch(epoch); }); })
      .def("on_server_frame", [](Core self, int server, Bytes header, Bytes payload, double now) {
        tell(self, [&](WorkerCore& own) { own.on_server_frame(server, header, payload, now); });
      })
      .def("on_local_frame", [](Core self, Bytes frame) { tell(self, [&](WorkerCore& own) { own.on_local_frame(frame); }); })
      .def("confirm", [](Core self) { tell(self, [](WorkerCore& own) { own.confirm(); }); })
      .def("release", [](Core self, const std::string& name) { tell(self, [&](WorkerCore& own) { own.release(name); }); })
      .def("collect_demands", [](Core self, bool collects) { tell(self, [&](WorkerCore& own) { own.collect_demands(collects); }); })
      .def("restart_clock", [](Core self, const std::string& name) { ask(self, [&](WorkerCore& own) { own.restart_clock(name, monotonic()); }); })
      .def("task_done", [](Core self, const TaskHandle& task) { tell(self, [&](WorkerCore& own) { own.task_done(*task); }); })
      .def("run_stage", [](Core self, const OperationHandle& operation, const TensorHandle& tensor, Writable values, double dense_ratio) {
        tell(self, [&](WorkerCore& own) { own.run_stage(operation.pointer, tensor.pointer, values, dense_ratio); });
      })
      .def("end_stages", [](Core self, const OperationHandle& operation, std::optional<Bytes> source) {
        tell(self, [&](WorkerCore& own) { own.end_stages(operation.pointer, source); });
      }, "operation"_a, "source"_a.none())
      .def("fail", [](Core self, const std::string& kind, const nb::bytes& text) {
        const Error error(kind, string_of(text));
        tell(self, [&](WorkerCore& own) { own.fail(error); });
      })
      .def("drain", [](Core self, double now) {
        Collector collector;
        ask(self, [&](WorkerCore& own) { while (own.drain(now, collector)) continue; });
        return std::move(collector.frames);
      });
}

void bind_questions(nb::class_<Handle<GuardedCore>>& core) {
  core.def_prop_ro("descriptor", [](Core self) { return self->events.wakeup.descriptor(); })
      .def("wake", [](Core self) { self->events.wakeup.raise(); })
      .def("clear_wakeup", [](Core self) { self->events.wakeup.clear(); })
      .def("set_traces", [](Core self, bool traces) { self->traces = traces; })
      .def("set_task_elements", [](Core self, size_t most) { ask(self, [&](WorkerCore& own) { own.task_elements = most; }); })
      .def("set_watched", [](Core self, bool watched) { self->watched = watched; })
      .def("notify", [](Core self, const TicketHandle& ticket, uint64_t token) { return self->notify(*ticket, token); })
      .def("take_done", [](Core self) { return release_dropped(), self->take_done(); })
      .def_prop_ro("has_news", [](Core self) { return self->has_news(); })
      .def("take_news", &take_news)
      .def("take_trace", [](Core self) { return trace_of(self->events); })
      .def_prop_ro("under_way", [](Core self) { return ask(self, [](WorkerCore& own) { return own.under_way(); }); })
      .def_prop_ro("completed", [](Core self) { return ask(self, [](WorkerCore& own) { return own.completed(); }); })
      .def_prop_ro("settled", [](Core self) { return ask(self, [](WorkerCore& own) { return own.exchange().settled(); }); })
      .def_prop_ro("retained_bytes", [](Core self) { return ask(self, [](WorkerCore& own) { return own.exchange().retained_bytes(); }); })
      .def_prop_ro("window", [](Core self) { return ask(self, [](WorkerCore& own) { return own.exchange().window(); }); })
      .def("next_round", [](Core self, const nb::bytes& name) { return ask(self, [text = string_of(name)](WorkerCore& own) { return own.next_round(text); }); })
      .def("step_under_way", [](Core self, const nb::bytes& name) {
        return ask(self, [text = string_of(name)](WorkerCore& own) { return own.step_under_way(text); });
      })
      .def("submitted", [](Core self, size_t most) { return ask(self, [&](WorkerCore& own) { return own.submitted(most); }); })
      .def("stalls", &stalls, "now"_a, "timeout"_a, "seconds"_a, "share"_a, "most"_a)
      .def("oldest", &oldest)
      .def("check", [](Core self) { ask(self, [](WorkerCore& own) { own.exchange().check(); }); });
}

}  // namespace

void bind_worker(nb::module_& module) {
  nb::class_<CountersHandle>(module, "Counters")
      .def(nb::new_([] { return CountersHandle{std::make_shared<Counters>()}; }))
      .def("read", [](const CountersHandle& self) {
        return nb::make_tuple(self->bytes_sent.load(), self->bytes_received.load(), self->dense_bytes_sent.load(), self->shared_memory_bytes_sent.load(),
                              double(self->encode_nanoseconds) * 1e-9, double(self->decode_nanoseconds) * 1e-9);
      })
      .def("add", [](const CountersHandle& self, uint64_t bytes_received, double encode_seconds, double decode_seconds) {
        self->bytes_received += bytes_received;
        self->encode_nanoseconds += uint64_t(encode_seconds * 1e9);
        self->decode_nanoseconds += uint64_t(decode_seconds * 1e9);
      }, "bytes_received"_a = 0, "encode_seconds"_a = 0.0, "decode_seconds"_a = 0.0);

  nb::class_<Window>(module, "Window")
      .def(nb::init<size_t, size_t>(), "partition_bytes"_a = 0, "credit"_a = 0)
      .def_prop_ro("bytes", &Window::bytes)
      .def("partition_bytes", &Window::partition_bytes, "share"_a)
      .def_prop_ro("rate", &Window::rate)
      .def_prop_ro("round_trip", &Window::round_trip)
      .def_prop_ro("needs_round_trip", &Window::needs_round_trip)
      .def("share_among", &Window::share_among)
      .def("measured_round_trip", &Window::measured_round_trip)
      .def("delivered", &Window::delivered);

  nb::class_<Epoch>(module, "Epoch")
      .def(nb::new_([](uint32_t number, std::vector<int> local_sizes, int rank, std::vector<double> shares, bool renumbers,
                       std::vector<int> server_machines) {
             return Epoch{number, std::move(local_sizes), rank, std::move(shares), renumbers, std::move(server_machines)};
           }),
           "number"_a, "local_sizes"_a, "rank"_a, "shares"_a, "renumbers"_a, "server_machines"_a);

  nb::class_<Handle<GuardedCore>> core(module, "WorkerCore");
  core.def(nb::new_([](const StateStoreHandle& states, const CountersHandle& counters, int local_rank, const std::vector<Writable>& staging,
                       size_t partition_bytes, size_t credit, size_t codec_threads, size_t retained_bytes) {
             const WorkerSettings settings{local_rank, {staging.begin(), staging.end()}, partition_bytes, credit, retained_bytes};
             return Handle<GuardedCore>{with_threads<GuardedCore>(settings, states.pointer, counters.pointer, codec_threads)};
           }),
           "states"_a, "counters"_a, "local_rank"_a = 0, "staging"_a = nb::tuple(), "partition_bytes"_a = 0, "credit"_a = 0,
           "codec_threads"_a = 1, "retained_bytes"_a = kRetainedBytes);
  bind_events(core);
  bind_questions(core);

  nb::class_<Handle<WorkerIo>>(module, "WorkerIo")
      .def(nb::new_([](Core core, SocketSettings settings) { return Handle<WorkerIo>{with_threads<WorkerIo>(core.pointer, settings)}; }))
      .def_prop_ro("sockets", [](Worker self) -> Sockets& { return self->sockets; })
      .def("begin_epoch", [](Worker self, const Epoch& epoch, const std::vector<int64_t>& servers) {
        require(servers.size() == epoch.shares.size(), "each server needs a share");
        without_gil([&] { self->begin_epoch(epoch, servers); });
      })
      .def("add_server_link", [](Worker self, int64_t number, const LinkHandle& link) { without_gil([&] { self->add_server_link(number, link.pointer); }); })
      .def("add_local_link", [](Worker self, int local_rank, const LinkHandle& link) { without_gil([&] { self->add_local_link(local_rank, link.pointer); }); })
      .def("send_to_server", [](Worker self, int server, Bytes header, Bytes payload) {
        without_gil([&] { self->send_to_server(server, {std::move(header), std::move(payload)}); });
      })
      .def("stop", [](Worker self) { without_gil([&] { self->stop(); }); });
}

}  // namespace psrt
