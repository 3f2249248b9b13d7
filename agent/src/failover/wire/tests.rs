//! Forged, replayed and malformed messages.

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use wgnode_core::keys::SecretKey;

use super::cipher::decode;
use super::*;
use crate::node::datapath::Mapping;

/// What the gateway with the key `own` has for that with the key `other`.
fn pairing(own: u8, other: u8) -> Pairing {
    let key = |byte| SecretKey::from_entropy([byte; 32]);
    Pairing::new(&key(own), key(other).public_key()).unwrap()
}

fn channel(own: u8, other: u8) -> HeartbeatChannel {
    HeartbeatChannel::new(&pairing(own, other)).unwrap()
}

fn heartbeat() -> Heartbeat {
    Heartbeat { held: [(7, 1 << 50)].into(), ready: [u64::MAX].into() }
}

fn open(channel: &mut HeartbeatChannel, datagram: &[u8]) -> Result<Heartbeat, Refusal> {
    channel.open(HeartbeatChannel::split(&mut datagram.to_vec())?.1)
}

/// The updates with the longest encoding.
fn largest_updates() -> [Update; 2] {
    let end = "[2001:db8::1]:65535".parse().unwrap();
    let mapping = Mapping {
        peer: u64::MAX,
        protocol: 6,
        source: end,
        destination: end,
        service: Some(end),
        translated: end,
        idle_seconds: u32::MAX,
        ended: [1, 1],
    };
    let (gateway, indices) = (Some(end.ip()), [Some(u32::MAX); 3]);
    let session = PeerSession { public_key: [9; 32], endpoint: end, gateway, indices, activity: 9 };
    [
        Update::Flows(vec![mapping; ENTRIES_AT_ONCE]),
        Update::Sessions(vec![session; ENTRIES_AT_ONCE]),
    ]
}

fn mutated(original: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        match rng.u8(..4) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, rng.u8(..)),
            2 => _ = bytes.splice(at..at, [0xff; 9]),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }
    bytes
}

#[test]
fn a_heartbeat_opens_once_and_only_for_its_recipient() {
    let (sender, mut receiver) = (channel(1, 2), channel(2, 1));
    let [first, second] = [(); 2].map(|()| sender.seal(&heartbeat()).unwrap());
    assert_eq!(open(&mut channel(3, 1), &first), Err(Refusal::Forged));
    assert_eq!(open(&mut channel(1, 2), &first), Err(Refusal::Forged), "sent back");
    assert_eq!(open(&mut receiver, &second), Ok(heartbeat()));
    assert_eq!(
        [&second, &first].map(|old| open(&mut receiver, old)),
        [const { Err(Refusal::Replayed) }; 2]
    );
    assert_eq!(open(&mut receiver, &first[..35]), Err(Refusal::Malformed));
    assert!(open(&mut receiver, &channel(1, 2).seal(&heartbeat()).unwrap()).is_ok(), "made again");
}

#[test]
fn no_damaged_heartbeat_is_accepted_or_keeps_the_real_one_out() {
    let (mut rng, mut receiver) = (Rng::with_seed(1), channel(2, 1));
    let datagram = channel(1, 2).seal(&heartbeat()).unwrap();
    for _ in 0..20_000 {
        let damaged = [&datagram[..32], &mutated(&datagram[32..], &mut rng)].concat();
        assert!(damaged == datagram || open(&mut receiver, &damaged).is_err());
    }
    assert_eq!(open(&mut receiver, &datagram), Ok(heartbeat()));
}

/// As from a gateway that has the keys, and a fault.
#[test]
fn any_bytes_decode_to_a_message_that_is_no_larger_or_are_refused() {
    fn fuzz<T: serde::Serialize + serde::de::DeserializeOwned>(message: &T) {
        let (mut rng, encoded) = (Rng::with_seed(2), postcard::to_allocvec(message).unwrap());
        let accepted = (0..20_000).filter_map(|_| {
            let bytes = mutated(&encoded, &mut rng);
            let again = postcard::to_allocvec(&decode::<T>(&bytes).ok()?).unwrap();
            assert!(again.len() <= bytes.len());
            Some(())
        });
        assert!((1..20_000).contains(&accepted.count()));
    }
    fuzz(&heartbeat());
    fuzz(&Notice { address: [192, 0, 2, 7].into(), term: 1 << 50 });
    for mut update in largest_updates() {
        match &mut update {
            Update::Flows(all) => all.truncate(2),
            Update::Sessions(all) => all.truncate(2),
            _ => unreachable!(),
        }
        fuzz(&update);
    }
}

#[test]
fn a_notice_survives_padding() {
    let notice = Notice { address: "2001:db8::7".parse().unwrap(), term: 5 };
    assert_eq!(Notice::decode(&[notice.encode(), vec![0; 30]].concat()), Some(notice));
    assert_eq!(Notice::decode(&notice.encode()[1..]), None);
}

#[tokio::test]
async fn a_stream_carries_the_largest_updates() {
    let ((near, far), standby) = (duplex(1 << 20), pairing(1, 2));
    let both = tokio::try_join!(
        Stream::connect(near, &standby),
        Stream::accept(far, |_| Some(pairing(2, 1)))
    );
    let (mut standby, mut holder) = both.unwrap();
    for update in largest_updates() {
        holder.send(&update).await.unwrap();
        assert_eq!(standby.receive::<Update>().await.unwrap(), update);
    }
}

#[tokio::test]
async fn a_recorded_stream_shows_nothing_and_is_refused_when_it_is_played_again() {
    let (near, mut far) = duplex(1 << 10);
    far.write_all(&[0; 32]).await.unwrap();
    Stream::connect(near, &pairing(1, 2)).await.unwrap().send(&"team/vpn").await.unwrap();
    let mut recorded = Vec::new();
    far.read_to_end(&mut recorded).await.unwrap();
    assert!(!recorded.windows(8).any(|part| part == b"team/vpn"));

    for (known, refusal) in [(Some(pairing(2, 1)), Refusal::Forged), (None, Refusal::UnknownSender)]
    {
        let (mut near, far) = duplex(1 << 10);
        near.write_all(&recorded).await.unwrap();
        let received = async { Stream::accept(far, |_| known).await?.receive::<String>().await };
        assert_eq!(received.await.unwrap_err().downcast_ref(), Some(&refusal));
    }
}
