// DPDK's classifier and scheduler (rte_acl, rte_sched) on the work that `floodway-bench engine` gives floodway.
// Usage: acl_sched CPU RULES TERMINALS SECONDS PRIORITIES BACKLOG. Prints one JSON object.
// BACKLOG frames always stay queued. rte_sched is faster with some, as it then sends several for each visit to a pipe.

#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <rte_acl.h>
#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_malloc.h>
#include <rte_mbuf.h>
#include <rte_random.h>
#include <rte_sched.h>
#include <rte_udp.h>

#define FRAMES 16384
#define BATCH 64
#define PORT 514
#define FIRST_TERMINAL RTE_IPV4(198, 18, 0, 0)
#define HUGE_PAGE (2ul << 20)
#define HEAP_SIZE (512ul << 20)
// 100 Gbit/s, in bytes. rte_sched has no "unlimited", and one core never gets near this.
#define LINE_RATE 12500000000ull

#define REQUIRE(condition, problem) \
    do { \
        if (!(condition)) \
            rte_exit(EXIT_FAILURE, "%s\n", problem); \
    } while (0)

struct frame {
    struct rte_ether_hdr ethernet;
    struct rte_ipv4_hdr ip;
    struct rte_udp_hdr udp;
    uint32_t key[2];
    // What the harness expects of this frame. Only the check reads these.
    uint32_t index, terminal;
    uint16_t priority;
} __rte_packed __rte_aligned(2);
_Static_assert(sizeof(struct frame) == 60, "the shortest Ethernet frame");

// rte_acl wants one byte and then groups of four. It gets the fewest that hold the key, since each byte is a step.
#define FIELDS 3
RTE_ACL_RULE_DEF(key_rule, FIELDS);

static struct rte_acl_ctx *acl;
static struct rte_sched_port *scheduler;
static uint32_t pipe_mask, priorities, backlog;

// The FIFO, laid out twice as long as its contents so that a batch is always one run of slots.
static struct rte_mbuf *fifo[2 * FRAMES + BATCH];
static uint32_t head, tail;
static uint32_t departures[FRAMES];

// Without reserved huge pages the EAL's own heap has small ones. This heap gives frames, trie and queues large ones.
static int huge_heap(void)
{
    void *memory = aligned_alloc(HUGE_PAGE, HEAP_SIZE);
    REQUIRE(memory, "out of memory");
    madvise(memory, HEAP_SIZE, MADV_HUGEPAGE);
    REQUIRE(rte_malloc_heap_create("huge") == 0, "cannot make a heap");
    REQUIRE(rte_malloc_heap_memory_add("huge", memory, HEAP_SIZE, NULL, 0, HUGE_PAGE) == 0, "cannot fill the heap");
    return rte_malloc_heap_get_socket("huge");
}

static void build_acl(int heap, const uint32_t (*keys)[2], uint32_t rules)
{
    acl = rte_acl_create(&(struct rte_acl_param){
        .name = "keys", .socket_id = heap, .rule_size = RTE_ACL_RULE_SZ(FIELDS), .max_rule_num = rules});
    REQUIRE(acl, "cannot make the classifier");
    for (uint32_t i = 0; i < rules; i++) {
        struct key_rule rule = {
            .data = {.category_mask = 1, .priority = rules - i, .userdata = 1 + i % priorities},
            .field = {{.value.u8 = IPPROTO_UDP, .mask_range.u8 = 0xff},
                      {.value.u32 = rte_be_to_cpu_32(keys[i][0]), .mask_range.u32 = 32},
                      {.value.u32 = rte_be_to_cpu_32(keys[i][1]), .mask_range.u32 = 32}},
        };
        REQUIRE(rte_acl_add_rules(acl, (struct rte_acl_rule *)&rule, 1) == 0, "cannot add a rule");
    }
    struct rte_acl_config config = {
        .num_categories = 1,
        .num_fields = FIELDS,
        .defs = {{RTE_ACL_FIELD_TYPE_BITMASK, 1, 0, 0, offsetof(struct frame, ip.next_proto_id)},
                 {RTE_ACL_FIELD_TYPE_MASK, 4, 1, 1, offsetof(struct frame, key[0])},
                 {RTE_ACL_FIELD_TYPE_MASK, 4, 2, 2, offsetof(struct frame, key[1])}},
    };
    REQUIRE(rte_acl_build(acl, &config) == 0, "cannot build the classifier");
}

static void build_scheduler(int heap, uint32_t rules, uint32_t terminals)
{
    uint32_t pipes = rte_align32pow2(terminals), busy_queues = terminals * RTE_MIN(rules, priorities);
    struct rte_sched_pipe_params pipe = {
        .tb_rate = LINE_RATE, .tb_size = 1 << 30, .tc_period = 40, .tc_ov_weight = 1, .wrr_weights = {1, 1, 1, 1}};
    struct rte_sched_subport_profile_params profile = {.tb_rate = LINE_RATE, .tb_size = 1 << 30, .tc_period = 40};
    struct rte_sched_subport_params subport = {
        .n_pipes_per_subport_enabled = pipes, .pipe_profiles = &pipe, .n_pipe_profiles = 1, .n_max_pipe_profiles = 1};
    for (uint32_t class = 0; class < RTE_SCHED_TRAFFIC_CLASSES_PER_PIPE; class++) {
        profile.tc_rate[class] = LINE_RATE;
        // Unused classes get no queues, except for the best-effort one, which must exist.
        if (class < priorities || class == RTE_SCHED_TRAFFIC_CLASS_BE) {
            subport.qsize[class] = rte_align32pow2(BATCH + 4 * backlog / busy_queues);
            pipe.tc_rate[class] = LINE_RATE;
        }
    }
    scheduler = rte_sched_port_config(&(struct rte_sched_port_params){
        .name = "backend", .socket = heap, .rate = LINE_RATE, .mtu = 1522,
        .frame_overhead = RTE_SCHED_FRAME_OVERHEAD_DEFAULT, .n_subports_per_port = 1, .subport_profiles = &profile,
        .n_subport_profiles = 1, .n_max_subport_profiles = 1, .n_pipes_per_subport = pipes});
    REQUIRE(scheduler && rte_sched_subport_config(scheduler, 0, &subport, 0) == 0, "cannot make the scheduler");
    for (uint32_t i = 0; i < pipes; i++)
        REQUIRE(rte_sched_pipe_config(scheduler, 0, i, 0) == 0, "cannot make a pipe");
    pipe_mask = pipes - 1;
}

static void build_frames(int heap, const uint32_t (*keys)[2], uint32_t rules, uint32_t terminals)
{
    struct rte_mempool *pool = rte_pktmbuf_pool_create("frames", FRAMES, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, heap);
    REQUIRE(pool && rte_pktmbuf_alloc_bulk(pool, fifo, FRAMES) == 0, "cannot make the frames");
    for (tail = 0; tail < FRAMES; tail++) {
        uint32_t rule = rte_rand_max(rules), terminal = rte_rand_max(terminals);
        *(struct frame *)rte_pktmbuf_append(fifo[tail], sizeof(struct frame)) = (struct frame){
            .ethernet.ether_type = RTE_BE16(RTE_ETHER_TYPE_IPV4),
            .ip = {.version_ihl = RTE_IPV4_VHL_DEF, .total_length = RTE_BE16(46), .time_to_live = 64,
                   .next_proto_id = IPPROTO_UDP, .src_addr = rte_cpu_to_be_32(FIRST_TERMINAL + terminal),
                   .dst_addr = RTE_BE32(RTE_IPV4(192, 0, 2, 200))},
            .udp = {.src_port = RTE_BE16(40000), .dst_port = RTE_BE16(PORT), .dgram_len = RTE_BE16(26)},
            .key = {keys[rule][0], keys[rule][1]},
            .index = tail, .terminal = terminal, .priority = rule % priorities,
        };
    }
}

static inline bool is_message(const struct frame *frame)
{
    return frame->ethernet.ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV4) && frame->ip.version_ihl == RTE_IPV4_VHL_DEF &&
           frame->udp.dst_port == RTE_BE16(PORT) && rte_be_to_cpu_16(frame->udp.dgram_len) >= 16;
}

// Takes a batch from the FIFO and puts back what the scheduler lets out. Returns how many that was.
static inline uint32_t step(void)
{
    if (head >= FRAMES) {
        memmove(fifo, fifo + head, (tail - head) * sizeof(*fifo));
        tail -= head;
        head = 0;
    }
    REQUIRE(tail - head >= BATCH, "the scheduler holds frames back");
    struct rte_mbuf **batch = fifo + head;
    head += BATCH;

    const uint8_t *data[BATCH];
    uint32_t pipes[BATCH], matches[BATCH];
    for (int i = 0; i < BATCH; i++) {
        data[i] = rte_pktmbuf_mtod(batch[i], const uint8_t *);
        rte_prefetch0(data[i]);
        rte_prefetch0(batch[i + BATCH]);
    }
    for (int i = 0; i < BATCH; i++) {
        const struct frame *frame = (const struct frame *)data[i];
        REQUIRE(is_message(frame), "a frame is damaged");
        pipes[i] = rte_be_to_cpu_32(frame->ip.src_addr) & pipe_mask;
    }
    rte_acl_classify(acl, data, matches, BATCH, 1);
    for (int i = 0; i < BATCH; i++) {
        uint32_t priority = matches[i] ? matches[i] - 1 : priorities - 1;
        rte_sched_port_pkt_write(scheduler, batch[i], 0, pipes[i], priority, 0, RTE_COLOR_GREEN);
    }
    REQUIRE(rte_sched_port_enqueue(scheduler, batch, BATCH) == BATCH, "the scheduler dropped a frame");
    if (FRAMES - (tail - head) <= backlog)
        return 0;
    uint32_t count = rte_sched_port_dequeue(scheduler, fifo + tail, BATCH);
    tail += count;
    return count;
}

static double messages_per_second(double seconds)
{
    uint64_t start = rte_rdtsc(), cycles = seconds * rte_get_tsc_hz(), messages = 0;
    while (rte_rdtsc() - start < cycles)
        for (int i = 0; i < FRAMES / BATCH; i++)
            messages += step();
    return (double)messages * rte_get_tsc_hz() / (rte_rdtsc() - start);
}

// Outside the timing: every frame still comes out, from its terminal's pipe and at its rule's priority.
static void check(void)
{
    for (int i = 0; i < 16 * FRAMES / BATCH; i++) {
        for (uint32_t count = step(); count > 0; count--) {
            const struct rte_mbuf *mbuf = fifo[tail - count];
            const struct frame *frame = rte_pktmbuf_mtod(mbuf, const struct frame *);
            uint32_t subport, pipe, priority, queue;
            rte_sched_port_pkt_read_tree_path(scheduler, mbuf, &subport, &pipe, &priority, &queue);
            REQUIRE(priority == frame->priority && pipe == frame->terminal, "a frame took the wrong queue");
            departures[frame->index]++;
        }
    }
    for (int i = 0; i < FRAMES; i++)
        REQUIRE(departures[i] > 0, "a frame never came out");
}

// The widest instructions are not always the fastest, so each algorithm that this CPU has gets a trial.
static const char *choose_algorithm(void)
{
    static const char *const names[] = {
        [RTE_ACL_CLASSIFY_SCALAR] = "scalar",       [RTE_ACL_CLASSIFY_SSE] = "sse",
        [RTE_ACL_CLASSIFY_AVX2] = "avx2",           [RTE_ACL_CLASSIFY_NEON] = "neon",
        [RTE_ACL_CLASSIFY_ALTIVEC] = "altivec",     [RTE_ACL_CLASSIFY_AVX512X16] = "avx512x16",
        [RTE_ACL_CLASSIFY_AVX512X32] = "avx512x32",
    };
    unsigned best = RTE_ACL_CLASSIFY_SCALAR;
    double best_rate = 0;
    for (int round = 0; round < 5; round++) {
        for (unsigned algorithm = RTE_ACL_CLASSIFY_SCALAR; algorithm < RTE_DIM(names); algorithm++) {
            double rate = rte_acl_set_ctx_classify(acl, algorithm) == 0 ? messages_per_second(0.02) : 0;
            if (rate > best_rate) {
                best = algorithm;
                best_rate = rate;
            }
        }
    }
    rte_acl_set_ctx_classify(acl, best);
    return names[best];
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 7, "usage: acl_sched CPU RULES TERMINALS SECONDS PRIORITIES BACKLOG");
    uint32_t rules = atoi(argv[2]), terminals = atoi(argv[3]);
    REQUIRE(rules > 0 && terminals > 0, "RULES and TERMINALS must be above zero");
    priorities = atoi(argv[5]);
    REQUIRE(priorities > 0 && priorities <= RTE_SCHED_TRAFFIC_CLASS_BE, "PRIORITIES must be from 1 to 12");
    backlog = atoi(argv[6]);
    REQUIRE(backlog < FRAMES / 2, "BACKLOG must be less than half the frames");
    char lcores[32];
    snprintf(lcores, sizeof(lcores), "--lcores=0@%d", atoi(argv[1]));
    char *options[] = {argv[0], lcores, "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry",
                       "--force-max-simd-bitwidth=512", "--log-level=*:error"};
    REQUIRE(rte_eal_init(RTE_DIM(options), options) >= 0, "cannot start DPDK");

    rte_srand(1);
    uint32_t(*keys)[2] = calloc(rules, sizeof(*keys));
    REQUIRE(keys, "out of memory");
    for (uint32_t i = 0; i < rules; i++)
        memcpy(keys[i], &(uint64_t){rte_rand()}, sizeof(*keys));
    int heap = huge_heap();
    build_acl(heap, keys, rules);
    build_scheduler(heap, rules, terminals);
    build_frames(heap, keys, rules, terminals);

    const char *algorithm = choose_algorithm();
    double rate = messages_per_second(atof(argv[4]));
    check();
    printf("{\"messages_per_second\": %.0f, \"algorithm\": \"%s\"}\n", rate, algorithm);
    return 0;
}
