//! Gives learners their copies, a little at a time.
//!
//! A learner gets every new change as a backup does. The copy goes through the same log, so each
//! part of it is as new as all that came before it.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwell_model::limits::HEARTBEAT;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_wire::messages::change::{Event, Session};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::{Change, Edit, GraphWrite};

use super::log::{Made, Record, Touched, event};
use super::pools::Effort;
use super::view::Entry;
use super::{Shard, Stripe, lock, moved};

/// Writes wait behind no more of a copy than about this.
const STEP_BYTES: usize = 1 << 20;
const STEP_SESSIONS: usize = 128;

/// Some slots of one stripe, on their way to one learner.
#[derive(Clone, Copy)]
struct Copying {
    stripe: usize,
    learner: u64,
    since: u64,
    slots: SlotSet,
}

impl Shard {
    pub(crate) async fn copy_to_learners(self: Arc<Self>) {
        let mut views = self.view.subscribe();
        loop {
            views.mark_unchanged();
            let Some(copying) = self.next_copy() else {
                let _ = views.changed().await;
                continue;
            };
            if self.copy(copying).await.is_err() {
                let _ = tokio::time::timeout(HEARTBEAT / 10, views.changed()).await;
                continue;
            }
            lock(&self.copied)
                .extend(copying.slots.iter().map(|slot| (slot, (copying.learner, copying.since))));
            self.news.send_replace(());
        }
    }

    fn next_copy(&self) -> Option<Copying> {
        let (view, copied, mut groups) =
            (self.view(), lock(&self.copied), BTreeMap::<_, SlotSet>::new());
        for (slot, learner, since) in
            view.roles.learners().filter(|it| copied.get(&it.0) != Some(&(it.1, it.2)))
        {
            groups.entry((since, learner)).or_default().insert(slot);
        }
        let ((since, learner), slots) = groups.pop_first()?;
        let &(stripe, slots) = self.by_stripe(&slots).first()?;
        Some(Copying { stripe, learner, since, slots })
    }

    /// Sessions and stages go first: a graph's edits that are applied meanwhile need them.
    async fn copy(self: &Arc<Self>, copying: Copying) -> Result<(), Error> {
        let (view, slots) = (self.view(), copying.slots);
        self.step(copying, move |shard, stripe, send| {
            for sessions in stripe.sessions.export(&slots).chunks(STEP_SESSIONS) {
                let session = |(session, applied): &(u64, Vec<[u64; 2]>)| Session {
                    session: *session,
                    applied: applied.concat(),
                };
                send(
                    slots,
                    Record::of(
                        Change {
                            sessions: sessions.iter().map(session).collect(),
                            ..Change::default()
                        },
                        &[],
                    ),
                );
            }
            let waiting = lock(&shard.stages).waiting_in(None, &slots);
            waiting
                .iter()
                .for_each(|it| send(it.slots, it.write.record(Change::default(), &it.slots)));
            slots.contains(0).then(|| send(SlotSet::from_iter([0]), stripe.record_memo()));
        })
        .await?;
        for table in &view.state.tables {
            let id = table.id;
            for slots in slots.chunks(4).into_iter().filter(|_| table.schema.is_some()) {
                self.step(copying, move |shard, _, send| shard.copy_graph(id, &slots, send))
                    .await?;
            }
            let mut next = view.with_id(id).map(|_| 0);
            while let Some(from) = next {
                let step = move |shard: &Self, stripe: &Stripe, send: Outlet<'_>| {
                    copy_rows(stripe, shard.view().with_id(id)?, &slots, from, send)
                };
                next = self.step(copying, step).await?;
            }
        }
        Ok(())
    }

    /// Does some work under the stripe's lock, and waits until the learner has what it sent.
    async fn step<T: Send + 'static>(
        self: &Arc<Self>,
        copying: Copying,
        work: impl FnOnce(&Self, &Stripe, Outlet<'_>) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let ticket = lock(&self.log).ticket();
        let done = self.work(Effort::Long, move |shard| {
            let stripe = shard.stripe(copying.stripe);
            let learning = stripe
                .roles
                .learners()
                .filter(|it| (it.1, it.2) == (copying.learner, copying.since));
            if !copying.slots.is_subset(&learning.map(|it| it.0).collect()) {
                return Err(moved());
            }
            Ok(work(shard, &stripe, &|slots, record| {
                shard.append(&stripe, &[copying.learner], slots, record)
            }))
        });
        let done = done.await?;
        self.flush(ticket).await.map(|()| done)
    }

    fn copy_graph(&self, graph_id: u64, slots: &SlotSet, send: Outlet<'_>) {
        let Some(graph) = self.graph(graph_id) else { return };
        let record = |edit, payload: &[u8]| {
            Record::of(
                event(Event::GraphWrite(GraphWrite {
                    graph_id,
                    edit: Some(edit),
                    ..GraphWrite::default()
                })),
                &[payload],
            )
        };
        send(*slots, record(Edit { action: Action::Clear.into(), ..Edit::default() }, &[]));
        for slot in slots.iter() {
            let edits = graph.read().export(slot);
            edits.into_iter().for_each(|(edit, payload)| {
                send(SlotSet::from_iter([slot]), record(edit, &payload))
            });
        }
    }
}

type Outlet<'a> = &'a dyn Fn(SlotSet, Made);

/// Gives the position to go on from. Counts go first, since an id that leaves them is written.
fn copy_rows(
    stripe: &Stripe,
    entry: &Entry,
    slots: &SlotSet,
    from: u64,
    send: Outlet<'_>,
) -> Option<u64> {
    let rows = stripe.tables.get(&entry.id)?;
    let mut ids: Vec<_> =
        slots.iter().filter(|_| from == 0).flat_map(|slot| rows.waiting_in(slot)).collect();
    let most = STEP_BYTES.div_ceil(4 * entry.table.width());
    let (mut rest, next) = rows.scan(from, most.min(16 << 10));
    rest.retain(|&id| slots.contains(slot_of(id)));
    ids.append(&mut rest);
    for ids in ids.chunks_mut(most) {
        ids.sort_unstable_by_key(|&id| slot_of(id));
        send(
            *slots,
            stripe.record(Change::default(), &[Touched { entry, ids, removed: false }], slots),
        );
    }
    next.filter(|_| rows.count_in(slots) > 0)
}
