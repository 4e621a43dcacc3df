use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::address::{Address, Port};

fn head(tags: [u8; ENTRIES], overflowed: u16) -> Head {
    let marks = (tags.iter().enumerate()).map(|(at, &tag)| Head::mark(at, Tag(tag.into())));
    Head(marks.sum::<u64>() + u64::from(overflowed) * Head::OVERFLOW)
}

/// As from a few clients that count their ports up, which a weak hash would bunch.
fn tuple(number: u32) -> Tuple {
    Tuple {
        source: Address::from_v4((number >> 14).to_be()),
        source_port: Port::new(32_768 + 2 * (number & 0x3fff) as u16),
        ..Tuple::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Bytes next to each other in value, and at the ends, are those that a borrow could confuse.
    #[test]
    fn a_head_is_searched_as_a_loop_would(
        tags in [(); ENTRIES].map(|()| prop::sample::select(&[0, 1, 2, 127, 128, 129, 255][..])),
        tag in prop::sample::select(&[1_u8, 2, 128, 255][..]),
        overflowed in prop::sample::select(&[0, 1, 2, 256, u16::MAX][..]),
    ) {
        let (head, place) = (head(tags, overflowed), |tag| tags.iter().position(|other| *other == tag));
        prop_assert_eq!(head.position(Tag(tag.into())), place(tag));
        prop_assert_eq!(head.vacancy(Tag(tag.into())), place(0).filter(|_| place(tag).is_none()));
        prop_assert_eq!(head.has_overflow(), overflowed != 0);
    }

    #[test]
    fn an_entry_names_one_direction_of_one_flow(slot in 0..Entry::SLOTS, generation: u16, direction in 0..2_usize) {
        let direction = Direction::from_index(direction);
        let entry = Entry::of(&Handle { slot, generation, direction });
        prop_assert_eq!((entry.slot(), entry.direction()), (slot, direction));
        prop_assert!(entry.is_for(generation) && !entry.is_for(generation.wrapping_add(1)));
        prop_assert!(!Entry::EMPTY.is_for(generation));
    }

    #[test]
    fn a_hint_leads_its_own_tuple_to_a_slot_and_a_blank_one_nowhere(
        words: [u32; 10], number: u32, slot in 0..Entry::SLOTS, direction in 0..2_usize,
    ) {
        let location = Salt { words, buckets: 1 }.locate(&tuple(number % 1_000_000));
        let direction = Direction::from_index(direction);
        let hint = Hint::to(&Handle { slot, generation: 0, direction }, &location);
        prop_assert_eq!(hint.read(&location), Some((slot, direction)));
        prop_assert_eq!(Hint::default().read(&location), None);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 8,
        ..Default::default()
    })]

    /// The oldest tuple leaves for each that comes, and one that has overflowed never moves into its bucket.
    #[test]
    fn a_full_table_in_steady_use_needs_far_less_than_its_overflow_map(words: [u32; 10]) {
        const FLOWS: u32 = 16_384;
        let salt = Salt { words, buckets: buckets(FLOWS) };
        let mut heads = vec![0; salt.buckets as usize];
        let mut held = std::collections::VecDeque::new();
        let (mut overflowed, mut most) = (0, 0);
        for number in 0..10 * FLOWS {
            if number >= 2 * FLOWS {
                let (bucket, mark) = held.pop_front().unwrap();
                heads[bucket] -= mark;
                overflowed -= u32::from(mark == Head::OVERFLOW);
            }
            let Location { bucket, tag, .. } = salt.locate(&tuple(number));
            prop_assert!((1..=255).contains(&tag.0));
            let head = &mut heads[bucket as usize];
            let mark = Head(*head).vacancy(tag).map_or(Head::OVERFLOW, |at| Head::mark(at, tag));
            *head += mark;
            held.push_back((bucket as usize, mark));
            overflowed += u32::from(mark == Head::OVERFLOW);
            most = most.max(overflowed);
        }
        prop_assert!(most < overflow_entries(FLOWS) * 6 / 10, "{most} tuples overflowed");
    }
}
