// The least XDP program that feeds AF_XDP: every frame goes to its queue's socket.

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} sockets SEC(".maps");

SEC("xdp")
int redirect(struct xdp_md *context)
{
    return bpf_redirect_map(&sockets, context->rx_queue_index, XDP_PASS);
}
