// The programs in the router's hub. `make filter` compiles this to filter.o, which is committed so that a build
// needs no clang. mod.rs has the same structures, and addresses.rs the same addresses.

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define be16 __builtin_bswap16
#define be32 __builtin_bswap32

static void *(*lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;
static long (*update)(void *map, const void *key, const void *value, __u64 flags) = (void *)BPF_FUNC_map_update_elem;
static long (*load_bytes)(const void *skb, __u32 offset, void *to, __u32 length) = (void *)BPF_FUNC_skb_load_bytes;
static long (*redirect)(__u32 interface, __u64 flags) = (void *)BPF_FUNC_redirect;
static __u64 (*now_ns)(void) = (void *)BPF_FUNC_ktime_get_ns;
static long (*assign)(void *lookup, void *socket, __u64 flags) = (void *)BPF_FUNC_sk_assign;
static long (*release)(void *socket) = (void *)BPF_FUNC_sk_release;

enum { SLOTS = 1 << 16, GATEWAY = 1, MAX_PORT_RANGES = 64, DNS_PORT = 53 };
enum { TCP = 1, UDP = 2 };
enum { SYN = 0x02, ACK = 0x10 };

// The numbers of the hub's taps, which the loader sets.
volatile const __u32 STACK, ALLOWED, REFUSED;

// A link's rules. Its entries in `grants` have the number `table`, so one update replaces them all.
struct link {
    __u32 table;
    struct {
        __u16 first, last, protocols;
    } ports[MAX_PORT_RANGES];
};

// A bit for each of a link's ranges of ports. In table 0, the grants that count at a guarded address.
struct grant {
    __u64 allowed, named, denied;
};

struct address {
    __u32 version, words[4];
};

struct place {
    __u32 prefix_bits, table;
    struct address address;
};

// A token bucket, as the time at which it will be full again.
struct meter {
    __u64 full_at_ns, dropped;
};

struct meters {
    struct meter datagrams, openings, refused;
};

// Of UDP, from one sandbox to another.
struct exchange {
    __u16 client, client_port, server, server_port;
};

struct map {
    __u32 type, key_size, value_size, max_entries, flags;
};

#define MAP(name, type, key, value, entries, flags) \
    struct map name SECTION("maps") = {BPF_MAP_TYPE_##type, sizeof(key), sizeof(value), entries, flags}

MAP(links, HASH, __u32, struct link, SLOTS, BPF_F_NO_PREALLOC);
MAP(grants, LPM_TRIE, struct place, struct grant, 1 << 27, BPF_F_NO_PREALLOC);
MAP(meters, HASH, __u32, struct meters, SLOTS, BPF_F_NO_PREALLOC);
MAP(exchanges, LRU_HASH, struct exchange, __u8, 1 << 14, 0);
MAP(listener, SOCKMAP, __u32, __u32, 1, 0);

struct packet {
    struct address from, to;
    // All zero unless it is TCP or UDP.
    __u16 protocol, from_port, to_port;
    // It is the first segment of a TCP connection.
    bool opens;
};

// Fragments and IPv4 options could hide a port, so they are not understood.
INLINE bool parse(struct __sk_buff *skb, struct packet *packet)
{
    __u32 offset = ETH_HLEN;
    __u8 protocol, transport[14] __attribute__((aligned(2))) = {};

    if (skb->vlan_present) {
        return false;
    } else if (skb->protocol == be16(ETH_P_IP)) {
        struct iphdr ip;
        if (load_bytes(skb, offset, &ip, sizeof ip) || ip.version != 4 || ip.ihl != 5 || ip.frag_off & be16(0x3fff))
            return false;
        packet->from = (struct address){4, {ip.saddr}};
        packet->to = (struct address){4, {ip.daddr}};
        protocol = ip.protocol, offset += sizeof ip;
    } else if (skb->protocol == be16(ETH_P_IPV6)) {
        struct ipv6hdr ip;
        if (load_bytes(skb, offset, &ip, sizeof ip) || ip.version != 6)
            return false;
        packet->from.version = packet->to.version = 6;
        __builtin_memcpy(packet->from.words, &ip.saddr, sizeof ip.saddr);
        __builtin_memcpy(packet->to.words, &ip.daddr, sizeof ip.daddr);
        protocol = ip.nexthdr, offset += sizeof ip;
    } else {
        return false;
    }

    if (protocol == IPPROTO_TCP && !load_bytes(skb, offset, transport, 14))
        packet->protocol = TCP;
    else if (protocol == IPPROTO_UDP && !load_bytes(skb, offset, transport, 8))
        packet->protocol = UDP;
    packet->from_port = transport[0] << 8 | transport[1];
    packet->to_port = transport[2] << 8 | transport[3];
    packet->opens = (transport[13] & (SYN | ACK)) == SYN;
    return true;
}

// The slot that has this address, or 0.
INLINE __u32 slot_of(const struct address *address)
{
    const __u32 *words = address->words;
    if (address->version == 4)
        return be32(words[0]) >> 16 == (198 << 8 | 19) ? be32(words[0]) & 0xffff : 0;
    return be32(words[0]) == 0xfdd5ec00 && !words[1] && !words[2] && be32(words[3]) < SLOTS ? be32(words[3]) : 0;
}

INLINE bool allows(const struct link *link, const struct address *address, __u16 protocol, __u16 port)
{
    struct place place = {8 * (sizeof place - sizeof place.prefix_bits), link->table, *address};
    const struct grant *grant = lookup(&grants, &place);
    if (!grant)
        return false;
    place.table = 0;
    const struct grant *guard = lookup(&grants, &place);
    __u64 open = guard ? grant->named & guard->named : grant->allowed, denied = grant->denied;

    bool is_open = false;
#pragma clang loop unroll(disable)
    for (int i = 0; i < MAX_PORT_RANGES && open | denied; i++, open >>= 1, denied >>= 1) {
        if (!(link->ports[i].protocols & protocol) || port < link->ports[i].first || port > link->ports[i].last)
            continue;
        if (denied & 1)
            return false;
        is_open |= open & 1;
    }
    return is_open;
}

// The router reads all links' packets from the same two taps, so no link may fill either.
INLINE long hand_over(__u32 tap, struct meter *meter, __u64 cost_ns, __u64 burst_ns)
{
    __u64 now = now_ns(), full_at = meter->full_at_ns > now ? meter->full_at_ns : now;
    if (full_at - now > burst_ns) {
        __sync_fetch_and_add(&meter->dropped, 1);
        return TC_ACT_SHOT;
    }
    meter->full_at_ns = full_at + cost_ns;
    return redirect(tap, 0);
}

// 20,000 a second, or 1,000 at once. A kibibyte weighs as much again.
INLINE long relay_datagram(struct __sk_buff *skb, struct meters *meters)
{
    return hand_over(ALLOWED, &meters->datagrams, 50000 * (1 + skb->len / 1024), 50000 * 1000);
}

// 100 a second, or 1,000 at once. Each holds one of the node's 28,000 ports for a minute after it is closed.
INLINE long relay_opening(struct meters *meters)
{
    return hand_over(ALLOWED, &meters->openings, 10000000, 10000000ull * 1000);
}

// 200 a second, or 200 at once.
INLINE long refuse(struct meters *meters)
{
    return hand_over(REFUSED, &meters->refused, 5000000, 5000000 * 200);
}

// Sees all that a sandbox sends. The number of a link's interface is its slot.
SECTION("classifier") int filter(struct __sk_buff *skb)
{
    __u32 slot = skb->ifindex;
    const struct link *link = lookup(&links, &slot);
    struct meters *own_meters = lookup(&meters, &slot);
    struct packet packet = {};
    if (!link || !own_meters || !parse(skb, &packet) || slot_of(&packet.from) != slot)
        return TC_ACT_SHOT;

    __u32 peer = slot_of(&packet.to);
    if (peer == GATEWAY && packet.protocol == UDP && packet.to_port == DNS_PORT)
        return relay_datagram(skb, own_meters);

    bool is_allowed = allows(link, &packet.to, packet.protocol, packet.to_port);
    if (!peer && is_allowed && packet.protocol == UDP)
        return relay_datagram(skb, own_meters);
    if (!peer && is_allowed)
        return packet.opens ? relay_opening(own_meters) : redirect(STACK, BPF_F_INGRESS);

    const struct link *peer_link = lookup(&links, &peer);
    if (peer_link && is_allowed) {
        if (packet.protocol == UDP)
            update(&exchanges, &(struct exchange){slot, packet.from_port, peer, packet.to_port}, &(__u8){0}, BPF_ANY);
        return redirect(peer, 0);
    }
    // An answer passes for as long as the other sandbox may ask.
    if (peer_link && allows(peer_link, &packet.from, packet.protocol, packet.from_port)) {
        struct exchange exchange = {peer, packet.to_port, slot, packet.from_port};
        if (packet.protocol == UDP ? !!lookup(&exchanges, &exchange) : !packet.opens)
            return redirect(peer, 0);
    }
    return refuse(own_meters);
}

// Sees all that the hub's stack and the router send, and so the hub needs no route for each link.
SECTION("classifier") int deliver(struct __sk_buff *skb)
{
    struct packet packet = {};
    __u32 slot = parse(skb, &packet) ? slot_of(&packet.to) : 0;
    return lookup(&links, &slot) ? redirect(slot, 0) : TC_ACT_SHOT;
}

// One listener takes the connections to every address and port.
SECTION("sk_lookup") int intercept(struct bpf_sk_lookup *search)
{
    void *socket = lookup(&listener, &(__u32){0});
    if (socket) {
        assign(search, socket, 0);
        release(socket);
    }
    return SK_PASS;
}

char licence[] SECTION("license") = "Apache-2.0";
