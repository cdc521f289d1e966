//! Made-up memory in the layouts of the programs that Compresso's paper measured.

use bellows_integration_tests::PAGE_LEN;
use bytemuck::{Pod, cast_slice};
use fastrand::Rng;

use crate::corpus::Page;

const SCALE: u32 = 16;
const VERTICES: usize = 1 << SCALE;
const EDGES: usize = 16 * VERTICES;
/// Where `malloc` puts small objects, and large arrays.
const HEAP: u64 = 0x55d0_4a21_3000;
const MAPPED: u64 = 0x7f3c_9e40_0010;
/// The points along each side of a grid.
const SIDE: usize = 96;

type Recipe = fn(&mut Rng) -> Vec<Page>;

pub const KINDS: [(&str, Recipe); 6] = [
    ("Graph500", graph500),
    ("PageRank", page_rank),
    ("Network", network),
    ("Object heap", object_heap),
    ("Dense grid", |_| wave(SIDE)),
    ("Sparse grid", |_| wave(SIDE / 3)),
];

/// An array's whole pages.
fn pages<T: Pod>(array: &[T]) -> Vec<Page> {
    cast_slice::<T, u8>(array)
        .as_chunks::<PAGE_LEN>()
        .0
        .to_vec()
}

/// Each vertex's sorted neighbours in Graph500's Kronecker graph, whose labels are shuffled.
fn kronecker(rng: &mut Rng) -> Vec<Vec<u32>> {
    let mut labels: Vec<u32> = (0..1 << SCALE).collect();
    rng.shuffle(&mut labels);
    let mut neighbours = vec![Vec::new(); VERTICES];
    for _ in 0..EDGES {
        let (from, to) = (0..SCALE).fold((0, 0), |(from, to), _| match rng.u8(..100) {
            ..57 => (2 * from, 2 * to),
            57..76 => (2 * from, 2 * to + 1),
            76..95 => (2 * from + 1, 2 * to),
            _ => (2 * from + 1, 2 * to + 1),
        });
        neighbours[labels[from] as usize].push(labels[to]);
        neighbours[labels[to] as usize].push(labels[from]);
    }
    neighbours.iter_mut().for_each(|list| list.sort_unstable());
    neighbours
}

fn offsets(neighbours: &[Vec<u32>]) -> Vec<u64> {
    let ends = neighbours.iter().scan(0, |end, list| {
        *end += list.len() as u64;
        Some(*end)
    });
    ends.collect()
}

/// A list of edges in no order, and the same graph in compressed rows, all in 64-bit integers.
fn graph500(rng: &mut Rng) -> Vec<Page> {
    let graph = kronecker(rng);
    let arcs = (graph.iter().zip(0_u64..))
        .flat_map(|(list, from)| list.iter().map(move |&to| [from, to.into()]));
    let targets: Vec<u64> = arcs.clone().map(|[_, to]| to).collect();
    let mut edges: Vec<_> = arcs.filter(|[from, to]| from < to).collect();
    rng.shuffle(&mut edges);
    [pages(&edges), pages(&offsets(&graph)), pages(&targets)].concat()
}

/// Compressed rows of 32-bit integers, and the ranks after ten rounds.
fn page_rank(rng: &mut Rng) -> Vec<Page> {
    let graph = kronecker(rng);
    let mut ranks = vec![1.0 / VERTICES as f64; VERTICES];
    for _ in 0..10 {
        let share = |&from: &u32| ranks[from as usize] / graph[from as usize].len() as f64;
        let rank =
            |list: &Vec<u32>| 0.15 / VERTICES as f64 + 0.85 * list.iter().map(share).sum::<f64>();
        ranks = graph.iter().map(rank).collect();
    }
    [
        pages(&graph.concat()),
        pages(&offsets(&graph)),
        pages(&ranks),
    ]
    .concat()
}

/// A flow network's arcs, as in mcf: four pointers, two costs, a state and a flow that is mostly 0.
fn network(rng: &mut Rng) -> Vec<Page> {
    const NODES: u64 = 50_000;
    const ARCS: u64 = 200_000;
    let node = |index| MAPPED + index * 104;
    let arc = |index| node(NODES) + index * 64;
    let fields = |index: u64| {
        let (tail, head, cost) = (index * NODES / ARCS, rng.u64(..NODES), rng.u64(..10_000));
        let (next_out, next_in) = (arc(index.saturating_sub(1)), arc(rng.u64(..=index)));
        let flow = u64::from(rng.u8(..10) == 0);
        [
            cost,
            node(tail),
            node(head),
            1,
            next_out,
            next_in,
            flow,
            cost,
        ]
    };
    pages(&(0..ARCS).map(fields).collect::<Vec<_>>())
}

/// Small objects behind `malloc`'s headers, as in a compiler or a simulator. Each has a class's
/// pointer; of its other words, 40% are 0, 25% small numbers and 35% pointers, mostly to neighbours.
fn object_heap(rng: &mut Rng) -> Vec<Page> {
    let mut words: Vec<u64> = Vec::new();
    while words.len() < 2 << 20 {
        let (here, class) = (words.len() as u64 * 8, rng.u64(..24));
        let size = 32 + 16 * (class % 8);
        words.extend([size | 1, HEAP - 0x20_0000 + class * 0x58]);
        words.extend((2..size / 8).map(|_| match rng.u8(..100) {
            ..40 => 0,
            40..65 => rng.u64(..1000),
            65..90 => HEAP + here.saturating_sub(16 * rng.u64(..256)),
            _ => HEAP + 16 * rng.u64(..=here / 16),
        }));
    }
    pages(&words)
}

/// A field of doubles, `steps` after a pulse at its centre. Where the wave has yet to come, the
/// solver has written zeros.
fn wave(steps: usize) -> Vec<Page> {
    let (mut now, mut before) = (vec![0.0_f64; SIDE.pow(3)], vec![0.0; SIDE.pow(3)]);
    let at = |x, y, z| (x * SIDE + y) * SIDE + z;
    now[at(SIDE / 2, SIDE / 2, SIDE / 2)] = 1.0;
    let inner = || 1..SIDE - 1;
    for _ in 0..steps {
        for (x, y) in inner().flat_map(|x| inner().map(move |y| (x, y))) {
            for point in at(x, y, 1)..at(x, y, SIDE - 1) {
                let pair = |stride| now[point - stride] + now[point + stride];
                let around = pair(1) + pair(SIDE) + pair(SIDE * SIDE);
                before[point] =
                    2.0 * now[point] - before[point] + 0.3 * (around - 6.0 * now[point]);
            }
        }
        std::mem::swap(&mut now, &mut before);
    }
    [pages(&now), pages(&before)].concat()
}
