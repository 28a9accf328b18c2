//! The public methods, against servers on loopback.

use shardwell::{
    Cluster, Constant, ErrorKind, JobOptions, Missing, Options, Pull, Push, RestoreOptions,
    SaveOptions, Sgd, SparseSettings, SparseTable,
};
use shardwell_server::{Config, Role, Server};

fn start(count: usize) -> (Cluster, Vec<Server>) {
    let first = Server::start(Config::local(Role::First { servers: count }, "t")).unwrap();
    let address = first.address().to_string();
    let join = |_| Server::start(Config::local(Role::Join { coordinator: address.clone() }, "t"));
    let servers = (1..count).map(join).map(Result::unwrap).chain([first]).collect();
    (Cluster::connect(&address, Options::default().with_token("t")).unwrap(), servers)
}

fn counter(cluster: &Cluster, name: &str, dim: u32) -> SparseTable {
    let settings = SparseSettings::new(dim)
        .with_init(Constant { value: 0.0 })
        .with_optimizer(Sgd { lr: 1.0, ..Sgd::default() });
    cluster.sparse_table(name, settings).unwrap()
}

#[test]
fn a_table_through_its_life() {
    let (cluster, _servers) = start(2);
    let table = counter(&cluster, "t", 1);
    table.push(&[1, 2, 1], &[1.0, 2.0, 3.0]).unwrap();
    table.assign(&[3, 4], &[7.0, 8.0]).unwrap();
    table.add(&[3], &[1.0]).unwrap();
    table.remove(&[4]).unwrap();
    assert_eq!(table.pull(&[1, 2, 3, 4], Missing::Init).unwrap(), [-4.0, -2.0, 8.0, 0.0]);
    assert_eq!(table.contains(&[3, 4]).unwrap(), [true, false]);
    assert_eq!(table.items(2).unwrap().map(|it| it.unwrap().0.len()).collect::<Vec<_>>(), [2, 1]);
    assert_eq!(table.pull(&[4], Missing::Error).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(table.push(&[1], &[1.0; 2]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(cluster.open_sparse_table("t").unwrap().len().unwrap(), 3);
    cluster.drop_table("t").unwrap();
    assert_eq!(table.len().unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn threads_push_to_two_tables_at_once() {
    let (cluster, _servers) = start(3);
    let narrow = counter(&cluster, "narrow", 1);
    let wide = counter(&cluster, "wide", 2);
    let ids: Vec<i64> = (0..50).collect();
    let pushes = [Push::new(&narrow, &ids, &[1.0; 50]), Push::new(&wide, &ids, &[1.0; 100])];
    std::thread::scope(|scope| {
        scope.spawn(|| (0..50).for_each(|_| cluster.push(&pushes).unwrap()));
        scope.spawn(|| (0..50).for_each(|_| cluster.push_without_waiting(&pushes).unwrap()));
    });
    let mut left = [0.0; 50];
    let mut right = [0.0; 100];
    let pulls = &mut [
        Pull::new(&narrow, &ids, Missing::Error, &mut left),
        Pull::new(&wide, &ids, Missing::Error, &mut right),
    ];
    cluster.pull(pulls).unwrap();
    assert_eq!((left, right), ([-100.0; 50], [-100.0; 100]));
}

#[test]
fn a_checkpoint_brings_a_table_and_its_extra_back() {
    let (cluster, _servers) = start(2);
    let folder = tempfile::tempdir().unwrap();
    let table = counter(&cluster, "t", 1);
    let url = folder.path().to_str().unwrap();
    table.push(&[1, 2], &[1.0, 2.0]).unwrap();
    let mut options = SaveOptions::default();
    options.extra = b"epoch 3";
    let saved = cluster.save(url, options).unwrap();
    table.clear().unwrap();
    assert_eq!(cluster.restore(url, RestoreOptions::default()).unwrap(), Some(saved));
    table.push(&[1], &[1.0]).unwrap();
    assert_eq!(table.pull(&[1, 2], Missing::Error).unwrap(), [-2.0, -2.0]);
}

#[test]
fn two_ranks_make_one_step() {
    let (cluster, _servers) = start(2);
    let rows = counter(&cluster, "t", 1);
    let sgd = Sgd { lr: 1.0, ..Sgd::default() };
    let dense = cluster.dense_table("w", &[2], &[5.0, 6.0], Some(sgd.into())).unwrap();
    let work = |rank| {
        let mut options = JobOptions::default();
        options.rank = Some(rank);
        options.size = Some(2);
        let job = cluster.job("job", options).unwrap();
        let mut step = job.step();
        step.push(Push::new(&rows, &[rank.into()], &[2.0])).unwrap();
        step.push_dense(&dense, &[1.0, rank as f32], None).unwrap();
        step.commit().unwrap();
        assert_eq!(job.gather("x", &[rank as u8]).unwrap(), [(0, vec![0]), (1, vec![1])]);
        job.finish().unwrap();
    };
    std::thread::scope(|scope| drop([0, 1].map(|rank| scope.spawn(move || work(rank)))));
    let mut weights = [0.0; 2];
    dense.pull(&mut weights).unwrap();
    assert_eq!((weights, rows.pull(&[0, 1], Missing::Error).unwrap()), ([4.0, 5.5], vec![-1.0; 2]));
}
