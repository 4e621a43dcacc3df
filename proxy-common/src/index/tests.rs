use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::address::{Address, Port};

fn head(tags: [u8; SEATS], spilled: u16) -> Head {
    let marks = (tags.iter().enumerate()).map(|(at, &tag)| Head::mark(at, Tag(tag.into())));
    Head(marks.sum::<u64>() + u64::from(spilled) * Head::SPILL)
}

/// As from a few clients that count their ports up, which a weak hash would bunch.
fn key(number: u32) -> Key {
    Key {
        remote: Address::from_v4((number >> 14).to_be()),
        remote_port: Port::new(32_768 + 2 * (number & 0x3fff) as u16),
        ..Key::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Bytes next to each other in value, and at the ends, are those that a borrow could confuse.
    #[test]
    fn a_head_is_searched_as_a_loop_would(
        tags in [(); SEATS].map(|()| prop::sample::select(&[0, 1, 2, 127, 128, 129, 255][..])),
        tag in prop::sample::select(&[1_u8, 2, 128, 255][..]),
        spilled in prop::sample::select(&[0, 1, 2, 256, u16::MAX][..]),
    ) {
        let (head, place) = (head(tags, spilled), |tag| tags.iter().position(|it| *it == tag));
        prop_assert_eq!(head.seat_of(Tag(tag.into())), place(tag));
        prop_assert_eq!(head.vacancy(Tag(tag.into())), place(0).filter(|_| place(tag).is_none()));
        prop_assert_eq!(head.has_spilled(), spilled != 0);
    }

    #[test]
    fn a_seat_names_one_side_of_one_flow(slot in 0..Seat::SLOTS, generation: u16, side in 0..2_usize) {
        let side = Side::from_index(side);
        let seat = Seat::of(&Handle { slot, generation, side });
        prop_assert_eq!((seat.slot(), seat.side()), (slot, side));
        prop_assert!(seat.is_for(generation) && !seat.is_for(generation.wrapping_add(1)));
        prop_assert!(!Seat::EMPTY.is_for(generation));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 8,
        ..Default::default()
    })]

    /// The oldest key leaves for each that comes, and a spilled key never moves to a seat.
    #[test]
    fn a_full_table_in_steady_use_needs_far_less_than_its_room_to_spill(words: [u32; 8]) {
        const FLOWS: u32 = 16_384;
        let salt = Salt { words, buckets: buckets(FLOWS) };
        let mut heads = vec![0; salt.buckets as usize];
        let mut held = std::collections::VecDeque::new();
        let (mut spilled, mut most) = (0, 0);
        for number in 0..10 * FLOWS {
            if number >= 2 * FLOWS {
                let (bucket, mark) = held.pop_front().unwrap();
                heads[bucket] -= mark;
                spilled -= u32::from(mark == Head::SPILL);
            }
            let Home { bucket, tag } = salt.home(&key(number));
            prop_assert!((1..=255).contains(&tag.0));
            let head = &mut heads[bucket as usize];
            let mark = Head(*head).vacancy(tag).map_or(Head::SPILL, |at| Head::mark(at, tag));
            *head += mark;
            held.push_back((bucket as usize, mark));
            spilled += u32::from(mark == Head::SPILL);
            most = most.max(spilled);
        }
        prop_assert!(most < spill_room(FLOWS) * 6 / 10, "{most} keys were spilled");
    }
}
