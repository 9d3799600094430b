// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// The maps that userspace fills in. Their keys and values are defined in ../layout.rs.
#pragma once

#include "generated.h"

#define MAX_HOST_ADDRESSES 16384
// The config allows each backend 1,024 ports of servers, and each server has one entry more.
#define MAX_SERVER_ENTRIES (MAX_BACKENDS * 1100)

#define MAPPED_ARRAY(name, item)                   \
	struct {                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY);  \
		__uint(map_flags, BPF_F_MMAPABLE); \
		__uint(max_entries, 1);            \
		__type(key, __u32);                \
		__type(value, item);               \
	} name SEC(".maps")

#define PREFIX_MAP(name)                              \
	struct {                                      \
		__uint(type, BPF_MAP_TYPE_LPM_TRIE);  \
		__uint(map_flags, BPF_F_NO_PREALLOC); \
		__uint(max_entries, 1);               \
		__type(key, struct IpPrefix);         \
		__type(value, __u32);                 \
	} name SEC(".maps")

#define HASH_MAP(name, key_type, value_type, size)    \
	struct {                                      \
		__uint(type, BPF_MAP_TYPE_HASH);      \
		__uint(map_flags, BPF_F_NO_PREALLOC); \
		__uint(max_entries, size);            \
		__type(key, key_type);                \
		__type(value, value_type);            \
	} name SEC(".maps")

// The rule table, as an array of cells. It is a map within a map, so that userspace can swap it whole.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_ARRAY);
		__uint(map_flags, BPF_F_MMAPABLE | BPF_F_INNER_MAP);
		__uint(max_entries, 1);
		__uint(key_size, sizeof(__u32));
		__uint(value_size, CELL_SIZE);
	});
} tables SEC(".maps");

MAPPED_ARRAY(shared, struct GlobalState);

// The loader sets the sizes of the next five.
MAPPED_ARRAY(fragments, struct FragmentBucket);
MAPPED_ARRAY(queues, struct QueueState);
// The terminals' networks.
PREFIX_MAP(from);
// For an address, the set of backends that have it.
PREFIX_MAP(to);

// For each queue, its AF_XDP socket.
struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

// For a MAC address, where the bridge has it.
HASH_MAP(stations, __u64, __u32, MAX_STATIONS);
// The set of this host's own addresses.
HASH_MAP(host_addresses, struct IpPrefix, __u32, MAX_HOST_ADDRESSES);
// The UDP servers that floodway forwards to.
HASH_MAP(servers, struct ServerKey, struct ServerEntry, MAX_SERVER_ENTRIES);

static __always_inline void *array_get(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}
