//! `pleat report --reprice`: recalculates past costs at today's prices.

use std::collections::HashMap;

use parking_lot::Mutex;
use pleat_wire::numbers::{counted, grouped};

use crate::cli::table::columns;
use crate::config::Config;
use crate::registry::catalogue_file;
use crate::runtime::now;
use crate::spend::report::ReportQuery;
use crate::spend::{Correction, Corrections, Dimension, Figure, Repricing, RoundTrip, Selection, Totals};
use crate::store::Store;
use pleat_engine::models::{Catalogue, Model, Pricing};

/// Today's prices, from the settings, the catalogue and the upstreams' last model lists.
struct CurrentPrices<'a> {
    config: &'a Config,
    catalogue: Catalogue,
    /// The key is the upstream's address and the model's name.
    models: Mutex<HashMap<(String, String), Model>>,
    /// One address at which each model was served, for old records that lack their upstream's address.
    addresses: HashMap<String, String>,
}

pub async fn run(
    config: &Config,
    store: &Store,
    selection: &Selection,
    model: Option<&str>,
    is_preview: bool,
) -> anyhow::Result<String> {
    if let Some(model) = model {
        let served =
            ReportQuery::new(selection, &config.zone, &[Dimension::Model]).ask(&mut store.connect().await?).await?;
        let is_served = served.groups.iter().any(|group| group.names[0].eq_ignore_ascii_case(model));
        anyhow::ensure!(is_served, "no round-trip has the model {model}; `pleat report --by model` lists the names");
    }
    let prices = CurrentPrices::load(config, store).await?;
    let repricing = Repricing { selection, model, pricing: &|trip, name| prices.of(trip, name), is_preview };
    let source = match &config.origins.file {
        Some(path) => format!("These prices are from the catalogue and {}:\n", path.display()),
        None => "These prices are the catalogue's. If you have set prices or discounts of your own, pass --config.\n"
            .to_owned(),
    };
    Ok(source + &text(&repricing.run(store, &config.zone).await?, is_preview))
}

impl<'a> CurrentPrices<'a> {
    async fn load(config: &'a Config, store: &Store) -> anyhow::Result<Self> {
        let catalogue = catalogue_file::load(&config.data_dir);
        let mut models = HashMap::new();
        let mut addresses = HashMap::new();
        for (address, name) in store.model_keys().await?.iter().filter_map(|key| key.split_once(' ')) {
            let model = config.model(name, address, &catalogue);
            store.load_model(&model, now()).await?;
            models.insert((address.to_owned(), name.to_owned()), model);
            addresses.insert(name.to_owned(), address.to_owned());
        }
        Ok(Self { config, catalogue, models: Mutex::new(models), addresses })
    }

    fn of(&self, trip: &RoundTrip, name: &str) -> Option<Pricing> {
        let configured = self.config.upstreams.iter().find(|it| it.name == trip.upstream).map(|it| &it.address);
        let recorded = Some(&trip.upstream_address).filter(|address| !address.is_empty());
        let address = recorded.or(configured).or(self.addresses.get(&trip.model)).map_or("", String::as_str);
        let mut models = self.models.lock();
        let mut model = |name: &str| {
            let key = (address.to_owned(), name.to_owned());
            let model = models.entry(key).or_insert_with(|| self.config.model(name, address, &self.catalogue));
            (model.is_hosted(), model.pricing())
        };
        let (is_hosted, _) = model(&trip.model);
        model(name).1.filter(|_| is_hosted || name == trip.model)
    }
}

fn text(corrections: &Corrections, is_preview: bool) -> String {
    let left_alone = match corrections.left_alone {
        0 => String::new(),
        count => format!(
            "Skipped: {} whose model has no exact price today, or whose record is too old to reprice.\n",
            counted(count, "round-trip")
        ),
    };
    if corrections.by_model.is_empty() {
        return "Today's prices change nothing.\n".to_owned() + &left_alone;
    }
    let digits = corrections.by_model.values().map(|correction| correction.after).sum::<Totals>().digits();
    let cost = |totals: &Totals| totals.money_text(Figure::Cost, digits);
    let row = |name: &str, before: &Totals, after: &Totals| {
        vec![name.to_owned(), grouped(before.count(Figure::RoundTrips)), cost(before), cost(after)]
    };
    let mut rows = vec![["model", "round-trips", "before", "after"].map(str::to_owned).to_vec()];
    let mut total = Correction::default();
    for (model, correction) in &corrections.by_model {
        rows.push(row(model, &correction.before, &correction.after));
        total.before += correction.before;
        total.after += correction.after;
    }
    rows.push(row("total", &total.before, &total.after));
    let plan_note = total.after.plan_note(digits).map(|note| format!("The total is {}, {note}.\n", cost(&total.after)));
    let text = columns(&rows, |column| column > 0) + &plan_note.unwrap_or_default() + &left_alone;
    text + match is_preview {
        true => "Nothing has been changed. To write this to the ledger and the budgets, add --apply.\n",
        false => "The ledger and the budgets have been corrected.\n",
    }
}
